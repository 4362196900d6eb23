// The page is drawn without this. It adds the values under the pointer, and the tabs.
const tip = document.getElementById("tip");
const parsed = new WeakMap();

function nearest(line, step) {
  if (!parsed.has(line)) {
    const pairs = line.dataset.points.trim().split(" ");
    parsed.set(line, pairs.map((pair) => pair.split(",").map(Number)));
  }
  return parsed.get(line).reduce((a, b) => (Math.abs(b[0] - step) < Math.abs(a[0] - step) ? b : a));
}

function element(tag, className, textContent) {
  return Object.assign(document.createElement(tag), { className, textContent });
}

function showValues(figure, plot, event) {
  const box = plot.querySelector(".rule").getBoundingClientRect();
  const across = Math.min(1, Math.max(0, (event.clientX - box.left) / box.width));
  for (const end of ["x1", "x2"]) plot.querySelector(".cursor").setAttribute(end, 100 * across);
  const cells = [...plot.querySelectorAll("[data-points]")].flatMap((line) => {
    const [step, value, error] = nearest(line, across * figure.dataset.steps);
    const format = (x) => ("share" in figure.dataset ? `${+(100 * x).toPrecision(4)}%` : x);
    const shown = error === undefined ? format(value) : `${format(value)} ± ${format(error)}`;
    return [
      element("span", `name ${line.classList[0]}`, line.dataset.name),
      element("b", "", shown),
      element("span", "note", `step ${step}`),
    ];
  });
  tip.replaceChildren(...cells);
  tip.hidden = !cells.length;
  const { clientWidth, clientHeight } = document.documentElement;
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 16, clientWidth - tip.offsetWidth))}px`;
  tip.style.top = `${Math.max(0, Math.min(event.clientY + 16, clientHeight - tip.offsetHeight))}px`;
}

for (const figure of document.querySelectorAll("figure")) {
  const plot = figure.querySelector(".plot");
  plot.addEventListener("pointermove", (event) => showValues(figure, plot, event));
  plot.addEventListener("pointerleave", () => (tip.hidden = true));
}

for (const browser of document.querySelectorAll(".browser")) {
  const buttons = browser.querySelectorAll(":scope > .tabs > button");
  const panels = browser.querySelectorAll(":scope > .panel");
  const choose = (chosen) =>
    buttons.forEach((button, index) => {
      button.ariaPressed = button === chosen;
      panels[index].hidden = button !== chosen;
    });
  for (const button of buttons) button.addEventListener("click", () => choose(button));
}
