// Starts the page: the parts that are drawn by script, and the links between them.
"use strict";

/** The row that the first finding points at, or else the row with the least headroom. */
function worstRow() {
  const headroom = reader("headroom");
  const tightest = () => allRows.reduce((a, b) => (headroom(b) < headroom(a) ? b : a));
  return report.findings.find((rows) => rows.length)?.[0] ?? tightest();
}

function linkFindings(table) {
  for (const opener of document.querySelectorAll("[data-finding]")) {
    const number = Number(opener.dataset.finding);
    const rows = new Set(report.findings[number]);
    const [first] = rows;
    const scope = { label: `Finding ${number + 1}`, first, test: (row) => rows.has(row) };
    opener.parentElement.classList.add("opens");
    opener.parentElement.addEventListener("click", (event) => {
      const isCopying = event.target !== opener && !getSelection().isCollapsed;
      if (!isCopying) table.show(scope);
    });
  }
}

document.body.classList.add("has-script");
for (const [id, charts] of Object.entries(report.plots)) {
  for (const chart of charts) addChart(byId(id), chart);
}
if (report.count) {
  const table = new Table();
  linkFindings(table);
  drawTree(table, worstRow());
  if (byId("layer-plots")) drawLayers(byId("layer-plots"), table);
}
