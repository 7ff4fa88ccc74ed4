"use strict";
const NEAR_COLUMNS = 4;
const MOST_FLAGS = 6;
const LEAST_DRAG = 0.01;
const LEAST_SPAN = 0.002;
const tip = document.getElementById("tip");

// Text goes in through `append`, which never parses it as markup.
function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

function row([colour, name, aside], figure) {
  const swatch = Object.assign(element("i"), { className: `key ${colour}`, hidden: !colour });
  return element("div", swatch, name, element("small", aside), element("span", figure));
}

function clock(seconds) {
  if (seconds < 60) return `${seconds.toFixed(2)} s`;
  const [hours, minutes, rest] = [seconds / 3600, (seconds / 60) % 60, seconds % 60].map(Math.floor);
  return `${hours ? `${hours}h ` : ""}${minutes}m ${String(rest).padStart(2, "0")}s`;
}

// A place along a chart is a part of its whole width, from 0 to 1.
for (const plot of document.querySelectorAll(".plot")) {
  const svg = plot.querySelector("svg");
  const paths = [...svg.children];
  const [cursor, chosen] = [".cursor", ".chosen"].map((name) => plot.querySelector(name));
  const reset = plot.parentNode.querySelector("button");
  const { width: columns, height } = svg.viewBox.baseVal;
  const whole = { columns, hover: JSON.parse(plot.dataset.hover), areas: paths.map((path) => path.getAttribute("d")) };
  const [begins, ends] = whole.hover.seconds;
  const placed = [...plot.parentNode.querySelectorAll(".tick, .flag, .spans > span")].map((part) => {
    const [left, width] = [part.style.left, part.style.width].map((percent) => parseFloat(percent) / 100);
    return { part, left, width };
  });
  let [shown, from, span, pressed, ownTicks] = [whole, 0, 1, null, []];

  function along({ clientX }) {
    const box = plot.getBoundingClientRect();
    return Math.max(0, Math.min(1, (clientX - box.left) / box.width));
  }

  function zoom(start, length) {
    [from, span] = [start, length];
    // The finer columns are narrower than a pixel until it is zoomed, and a spike could then vanish.
    const fine = plot.dataset.fine && JSON.parse(plot.dataset.fine);
    shown = fine && fine.columns * span <= columns * 1.2 ? fine : whole;
    paths.forEach((path, index) => path.setAttribute("d", shown.areas[index]));
    svg.setAttribute("viewBox", `${from * shown.columns} 0 ${span * shown.columns} ${height}`);
    const hasOwnTicks = span < 1 && ends > begins;
    for (const { part, left, width } of placed) {
      const at = (left - from) / span;
      part.style.left = `${at * 100}%`;
      if (width) part.style.width = `${(width / span) * 100}%`;
      else part.hidden = at < 0 || at > 1 || (hasOwnTicks && part.classList.contains("tick"));
    }
    ownTicks.forEach((tick) => tick.remove());
    ownTicks = (hasOwnTicks ? [0.1, 0.3, 0.5, 0.7, 0.9] : []).map((at) => {
      const tick = element("span", clock(begins + (from + at * span) * (ends - begins)));
      return plot.appendChild(Object.assign(tick, { className: "tick", style: `left:${at * 100}%` }));
    });
    reset.hidden = span === 1;
  }

  reset.addEventListener("click", () => zoom(0, 1));
  plot.addEventListener("dblclick", () => zoom(0, 1));
  plot.addEventListener("pointerdown", (event) => (pressed = along(event)));
  addEventListener("pointerup", (event) => {
    const length = pressed === null ? 0 : Math.abs(along(event) - pressed);
    if (length > LEAST_DRAG && length * span > LEAST_SPAN) zoom(from + Math.min(along(event), pressed) * span, length * span);
    [pressed, chosen.hidden] = [null, true];
  });
  plot.addEventListener("pointerleave", () => (tip.hidden = cursor.hidden = true));
  plot.addEventListener("pointermove", (event) => {
    const [at, { keys, runs, flags }] = [along(event), shown.hover];
    const column = Math.min(shown.columns - 1, Math.floor((from + at * span) * shown.columns));
    const [title, total, rows] = runs.findLast(([start]) => start <= column)[1];
    const near = flags.filter(([flag]) => Math.abs(flag - column) <= NEAR_COLUMNS).slice(-MOST_FLAGS);
    tip.replaceChildren(
      element("div", title ?? clock(begins + ((column + 0.5) / shown.columns) * (ends - begins)), element("span", total)),
      ...rows.map(([key, figure]) => row(keys[key], figure)),
      ...near.map(([, text]) => element("p", text)),
    );
    tip.hidden = cursor.hidden = false;
    cursor.style.left = `${at * 100}%`;
    chosen.hidden = pressed === null;
    chosen.style = `left:${Math.min(at, pressed) * 100}%;width:${Math.abs(at - pressed) * 100}%`;
    const fits = event.clientX + 16 + tip.offsetWidth < document.documentElement.clientWidth;
    tip.style.left = `${Math.max(0, fits ? event.clientX + 16 : event.clientX - 16 - tip.offsetWidth)}px`;
    tip.style.top = `${Math.max(0, Math.min(event.clientY + 12, innerHeight - tip.offsetHeight - 8))}px`;
  });
}

for (const icicle of document.querySelectorAll(".icicle")) {
  const place = (cell) => ["--start", "--share"].map((name) => Number(cell.style.getPropertyValue(name)));
  icicle.addEventListener("click", ({ target }) => {
    const chosen = target.closest("button");
    if (!chosen) return;
    const [from, span] = place(chosen);
    if (!span) return;
    icicle.style.setProperty("--from", from);
    icicle.style.setProperty("--span", span);
    for (const cell of icicle.children) {
      const [start, share] = place(cell);
      cell.hidden = Math.min(start + share, from + span) - Math.max(start, from) < span / 1e4;
    }
  });
}
