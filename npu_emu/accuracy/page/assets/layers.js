// The plots by layer: a point for each node and pass, with the worst of all its runs.
"use strict";

const MOST_HEADROOM = 32; // In bits. All that have more are drawn on one line.
const ERROR_PLOT = {
  y: { title: "Relative L2 error", kind: "error", base: 10 },
  worse: greatest,
  isDrawn: (error) => error !== 0,
};
const LAYER_PLOTS = [
  {
    key: "headroom",
    title: "Least headroom",
    y: { title: "Bits left", kind: "bits", most: MOST_HEADROOM },
    limit: { name: "overflow", y: 0 },
    worse: least,
    isDrawn: (bits) => bits < Infinity,
  },
  { key: "error", title: "Own error", ...ERROR_PLOT },
  { key: "accumulated", title: "Error so far", ...ERROR_PLOT },
];

function layerSeries({ key, worse, isDrawn }) {
  const { codes } = columns.get("name");
  const [measure, pass, verdict] = [key, "pass", "verdict"].map(reader);
  const worst = { forward: new Map(), backward: new Map(), failed: new Map() };
  for (const row of allRows) {
    const value = measure(row);
    if (value === null || !isDrawn(value)) continue;
    const ofNodes = worst[fails(verdict(row)) ? "failed" : pass(row)];
    ofNodes.set(codes[row], worse(ofNodes.get(codes[row]) ?? null, value));
  }
  return [
    { name: "forward", colour: "c0", style: "dots", points: [...worst.forward] },
    { name: "backward", colour: "c1", style: "dots", points: [...worst.backward] },
    { name: "failed", colour: "bad", style: "marks", points: [...worst.failed] },
  ];
}

/** Add the plots to `parent`. A click on a point shows that node's rows in `table`. */
function drawLayers(parent, table) {
  const { values, codes } = columns.get("name");
  for (const measure of LAYER_PLOTS) {
    addChart(parent, {
      ...measure,
      x: { title: "Node, in the order of its first run" },
      series: layerSeries(measure),
      nameOf: (code) => values[code],
      open: (code) => table.show({ label: values[code], test: (row) => codes[row] === code }),
    });
  }
  const why = columns.has("error")
    ? "The error so far was not measured: ne.check_accuracy and ne.drift give it."
    : "Errors were not measured: add --reference to npu-emu run.";
  if (!columns.has("accumulated")) parent.after(element("p", { class: "quiet" }, why));
}
