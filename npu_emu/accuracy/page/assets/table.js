// The table of all rows. It sorts and filters positions, and draws only the rows in view.
"use strict";

const ROW_HEIGHT = 30;
const ROWS_IN_VIEW = 18;
const MOST_SCROLL = 8e6; // Browsers limit an element's height, in pixels.
const collator = new Intl.Collator("en", { numeric: true });

/** Order two values of a column. NaN is above Inf, since it is the worse result. */
function comparison(column) {
  if (column.kind === "verdict") return (a, b) => severity(a) - severity(b);
  if (column.kind === "text") return collator.compare;
  return (a, b) => Number.isNaN(a) - Number.isNaN(b) || (a > b) - (a < b);
}

/** `rows` in the order of a column, with missing values last. Equal rows keep their order. */
function sortedRows(rows, column, direction) {
  const { values, codes } = column;
  const compare = comparison(column);
  const ranks = new Int32Array(values.length).fill(values.length);
  const present = [...values.keys()].filter((code) => values[code] !== null);
  present.sort((a, b) => direction * compare(values[a], values[b]));
  present.forEach((code, rank) => (ranks[code] = rank));
  return rows.slice().sort((a, b) => ranks[codes[a]] - ranks[codes[b]]);
}

/** A test of a row, which asks `accepts` only once about each of the column's values. */
function rowTest(column, accepts) {
  const accepted = column.values.map(accepts);
  return (row) => accepted[column.codes[row]];
}

class Table {
  constructor() {
    this.columns = report.columns.filter((column) => column.width);
    this.scroller = byId("scroller");
    this.form = byId("filters");
    this.ordered = allRows;
    this.sorting = null;
    this.scope = null; // The rows of a finding, a subtree or a point of a plot.
    this.drawHeadings();
    this.addFilters();
    this.scroller.addEventListener("scroll", () => this.draw());
    this.scroller.addEventListener("keydown", (event) => this.moveSelection(event));
    this.filter();
  }

  drawHeadings() {
    this.headings = this.columns.map((column) => {
      const sorter = button({ title: column.help }, () => this.sortBy(column), column.title);
      const heading = element("th", { scope: "col", class: column.isNumber ? "number" : "" }, sorter);
      heading.style.width = `${column.width}em`;
      return heading;
    });
    byId("headings").append(...this.headings);
    const width = this.columns.reduce((sum, column) => sum + column.width, 0);
    byId("extent").style.minWidth = `${width}em`;
  }

  addFilters() {
    for (const key of ["verdict", "pass", "step", "rank"]) {
      const control = this.form.elements[key];
      const values = columns.get(key)?.values.filter((value) => value !== null) ?? [];
      control.parentElement.hidden = key !== "verdict" && values.length < 2;
      if (control.options && values.length) {
        values.sort(comparison(columns.get(key)));
        control.addEventListener("change", () => this.filter());
        control.append(...values.map((value) => new Option(value)));
      }
    }
    for (const field of this.form.querySelectorAll("input")) {
      field.addEventListener("input", () => this.filter());
    }
    this.form.addEventListener("submit", (event) => event.preventDefault());
    byId("clear").addEventListener("click", () => this.show(null));
    byId("scope").addEventListener("click", () => {
      this.scope = null;
      this.filter();
      this.scroller.focus();
    });
  }

  /** Sort with the worst first, then in reverse, then again in the order of the program. */
  sortBy(column) {
    const last = this.sorting?.column === column ? this.sorting.direction : 0;
    const first = column.descends ? -1 : 1;
    const direction = last === 0 ? first : last === first ? -first : 0;
    this.sorting = { column, direction };
    this.ordered = direction ? sortedRows(allRows, column, direction) : allRows;
    for (const heading of this.headings) heading.removeAttribute("aria-sort");
    const heading = this.headings[this.columns.indexOf(column)];
    if (direction) heading.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
    this.filter();
  }

  /** Drop all filters. If there is a `scope`, go to the rows that pass its `test`, at its `first`. */
  show(scope) {
    this.form.reset();
    this.scope = scope;
    this.filter();
    if (!scope) return;
    this.goTo(Math.max(this.rows.indexOf(scope.first), 0));
    byId("rows").scrollIntoView();
    this.scroller.focus({ preventScroll: true });
  }

  tests() {
    const controls = this.form.elements;
    const tests = this.scope ? [this.scope.test] : [];
    const texts = report.columns.filter((column) => !column.isNumber);
    for (const word of controls.text.value.toLowerCase().match(/\S+/g) ?? []) {
      const found = texts.map((x) => rowTest(x, (text) => text?.toLowerCase().includes(word)));
      tests.push((row) => found.some((test) => test(row)));
    }
    for (const key of ["verdict", "pass", "step", "rank"]) {
      const wanted = controls[key].value;
      const column = columns.get(key);
      const equals = (value) => value === (column.isNumber ? Number(wanted) : wanted);
      if (wanted) tests.push(rowTest(column, wanted === "failing" ? fails : equals));
    }
    return tests;
  }

  filter() {
    const tests = this.tests();
    this.rows = this.ordered.filter((row) => tests.every((test) => test(row)));
    const share = tests.length ? `${formatted("count", this.rows.length)} of ` : "";
    byId("count").textContent = share + counted(report.count, "row");
    byId("scope").hidden = !this.scope;
    byId("scope").textContent = shortened(this.scope?.label ?? "", 80);
    byId("clear").hidden = !tests.length;
    byId("nothing").hidden = this.rows.length > 0;
    byId("table").setAttribute("aria-rowcount", this.rows.length + 1);

    this.outOfView = Math.max(this.rows.length - ROWS_IN_VIEW, 0);
    this.pixelsPerRow = Math.min(ROW_HEIGHT, MOST_SCROLL / this.outOfView);
    const height = (this.rows.length - this.outOfView + 1) * ROW_HEIGHT;
    byId("extent").style.height = `${height + this.outOfView * this.pixelsPerRow}px`;
    this.scroller.style.maxHeight = `${height}px`;
    this.scroller.style.overflowY = this.outOfView ? "scroll" : "hidden";
    // A horizontal scroll bar must not hide the last row.
    const bar = this.scroller.offsetHeight - this.scroller.clientHeight;
    this.scroller.style.maxHeight = `${height + bar}px`;
    this.scroller.scrollTop = 0;
    this.select(-1);
  }

  get firstInView() {
    const first = Math.round(this.scroller.scrollTop / this.pixelsPerRow);
    return Math.max(0, Math.min(first, this.outOfView));
  }

  draw() {
    const first = this.firstInView;
    const inView = this.rows.slice(first, first + ROWS_IN_VIEW);
    byId("body").replaceChildren(...inView.map((row, i) => this.line(row, first + i)));
  }

  line(row, position) {
    const cells = this.columns.map((column) => {
      const text = shortened(formatted(column.kind, column.values[column.codes[row]]));
      if (column.kind === "verdict") return element("td", {}, badge(text));
      if (column.isNumber) return element("td", { class: "number" }, text);
      return element("td", { class: `of-${column.key}`, title: text }, element("bdi", {}, text));
    });
    const state = { "aria-rowindex": position + 2, "aria-current": position === this.selected };
    const line = element("tr", state, ...cells);
    line.addEventListener("click", () => this.select(position));
    return line;
  }

  /** Mark the row at `position`, and list all of its fields under the table. -1 marks none. */
  select(position) {
    this.selected = position;
    const row = this.rows[position];
    const fields = report.columns.flatMap(({ title, kind, values, codes }) => {
      const text = formatted(kind, values[codes[row]]);
      const field = [element("dt", {}, title), element("dd", {}, text)];
      return text ? [element("div", { class: text.length > 24 ? "wide" : "" }, ...field)] : [];
    });
    byId("details").replaceChildren(...fields);
    this.draw();
  }

  moveSelection(event) {
    const [page, all] = [ROWS_IN_VIEW, this.rows.length];
    const moves = { ArrowDown: 1, ArrowUp: -1, PageDown: page, PageUp: -page, End: all, Home: -all };
    if (!(event.key in moves)) return;
    event.preventDefault();
    this.goTo(Math.max(0, Math.min(this.selected + moves[event.key], all - 1)));
  }

  /** Select the row at `position`, and scroll no further than it takes to see it. */
  goTo(position) {
    const first = Math.min(position, Math.max(this.firstInView, position - ROWS_IN_VIEW + 1));
    this.scroller.scrollTop = first * this.pixelsPerRow;
    this.select(position);
  }
}
