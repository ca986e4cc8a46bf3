// The tree of modules, made from the rows' names. A module's children are drawn when it opens.
"use strict";

const MOST_DEPTH = 24;
const CHILDREN_AT_ONCE = 200;
const FULL_HEADROOM = 16; // The bits that fill a module's gauge.

/** A module, with the worst of what was measured in it and in all that it contains. */
function newModule(name, path) {
  return { name, path, children: new Map(), rows: 0, severity: 0, headroom: null, error: null };
}

/** The child that a `part` of a path, such as ".mlp", names. It is made if it is new. */
function childOf(parent, part) {
  if (!parent.children.has(part)) {
    const isIndex = /^\.\d+$/.test(part); // "layers.7" says more than "7".
    const name = isIndex ? parent.name + part : part.replace(/^[./](?=.)/, "");
    parent.children.set(part, newModule(name, parent.path + part));
  }
  return parent.children.get(part);
}

/** The root module, and for each of the rows' names the modules from the root down to it. */
function moduleTree() {
  const root = newModule("", "");
  const { values, codes } = columns.get("name");
  const chains = values.map((name) => {
    const parts = name.split(/(?=[./])/);
    parts.push(parts.splice(Math.min(parts.length, MOST_DEPTH) - 1).join(""));
    let parent = root;
    return parts.map((part) => (parent = childOf(parent, part)));
  });
  const [verdict, headroom, error] = ["verdict", "headroom", "error"].map(reader);
  for (const row of allRows) {
    const [worst, bits, size] = [severity(verdict(row)), headroom(row), error(row)];
    for (const module of chains[codes[row]]) {
      module.rows += 1;
      module.severity = Math.max(module.severity, worst);
      module.headroom = least(module.headroom, bits);
      module.error = greatest(module.error, size);
    }
  }
  return { root, chains };
}

function headroomCell(bits) {
  const gauge = element("i");
  gauge.style.width = `${100 * Math.max(0, Math.min(bits / FULL_HEADROOM, 1))}%`;
  const cell = element("span", { class: "number" }, formatted("bits", bits));
  if (bits === null) return cell;
  if (bits < report.lowHeadroom) cell.classList.add(bits < 0 ? "bad" : "warning");
  cell.append(element("span", { class: "gauge" }, gauge));
  return cell;
}

/** Draw the tree, opened down to the module of `worstRow`. `table` shows a module's rows. */
function drawTree(table, worstRow) {
  const { root, chains } = moduleTree();
  const { codes } = columns.get("name");
  const wayToWorst = chains[codes[worstRow]];

  function item(module, depth) {
    const test = (row) => chains[codes[row]][depth] === module;
    const showRows = () => table.show({ label: module.path, test });
    const label = element("bdi", {}, shortened(module.name));
    const title = shortened(module.path);
    const name = module.children.size
      ? button({ class: "name", title, "aria-expanded": false }, toggle, label)
      : element("span", { class: "name", title }, label);
    name.style.setProperty("--depth", depth);
    const line = element(
      "div",
      { class: module === wayToWorst.at(-1) ? "module worst" : "module" },
      name,
      element("span", {}, badge(report.verdicts[module.severity])),
      headroomCell(module.headroom),
      element("span", { class: "number" }, formatted("error", module.error)),
      button({ class: "link number" }, showRows, counted(module.rows, "row")),
    );
    const node = element("li", {}, line);

    function toggle() {
      const opens = node.children.length === 1;
      name.setAttribute("aria-expanded", opens);
      if (opens) node.append(list(module, depth + 1));
      else node.lastChild.remove();
    }
    if (module.children.size && wayToWorst.includes(module)) toggle();
    return node;
  }

  function list(parent, depth) {
    const node = element("ul");
    const waiting = [...parent.children.values()];
    const worst = waiting.indexOf(wayToWorst[depth]);
    if (worst >= CHILDREN_AT_ONCE) waiting.unshift(...waiting.splice(worst, 1));
    const more = button({ class: "link more" }, extend);
    const last = node.appendChild(element("li", {}, more));

    function extend() {
      last.before(...waiting.splice(0, CHILDREN_AT_ONCE).map((module) => item(module, depth)));
      more.textContent = `Show more (${formatted("count", waiting.length)} left)`;
      if (!waiting.length) last.remove();
    }
    extend();
    return node;
  }

  const tree = byId("tree");
  for (const heading of tree.querySelectorAll("[data-column]")) {
    if (!columns.has(heading.dataset.column)) heading.replaceChildren();
  }
  tree.append(list(root, 0));
  const worst = tree.querySelector(".worst").getBoundingClientRect();
  tree.scrollTop = worst.top - tree.getBoundingClientRect().top - tree.clientHeight * 0.75;
  tree.scrollTop -= tree.scrollTop % ROW_HEIGHT;
}
