// Every page works without this file. It adds the charts, the theme switch and a few conveniences.
"use strict";

const root = document.documentElement;
if (localStorage.theme) root.dataset.theme = localStorage.theme;

// A custom property holds an unresolved light-dark(), so an element has to resolve it.
function colour(name) {
  const probe = document.body.appendChild(document.createElement("i"));
  probe.style.color = `var(--${name})`;
  const resolved = getComputedStyle(probe).color;
  probe.remove();
  return resolved;
}

function draw(canvas) {
  const { kind, labels, links, series } = JSON.parse(canvas.dataset.chart);
  const stacked = kind === "bar";
  Chart.defaults.color = colour("dim");
  Chart.defaults.font.family = getComputedStyle(document.body).fontFamily;
  Chart.defaults.font.size = 11;
  Chart.getChart(canvas)?.destroy();
  new Chart(canvas, {
    type: kind,
    data: {
      labels,
      datasets: series.map(({ name, points }) => ({
        label: name,
        data: points,
        backgroundColor: colour(name),
        borderColor: colour(name),
        borderWidth: stacked ? 0 : 1.5,
        pointRadius: 1,
        categoryPercentage: 0.92,
      })),
    },
    options: {
      animation: false,
      maintainAspectRatio: false,
      interaction: { mode: "index", intersect: false },
      plugins: { legend: { align: "end", labels: { boxWidth: 8, boxHeight: 8 } } },
      scales: {
        x: { stacked, grid: { display: false }, ticks: { maxRotation: 0, autoSkipPadding: 28 } },
        y: {
          stacked,
          beginAtZero: true,
          border: { display: false },
          grid: { color: colour("line") },
          ticks: { maxTicksLimit: 5, precision: stacked ? 0 : undefined },
        },
      },
      onClick(event, [column], chart) {
        if (!column) return;
        const [bar] = stacked ? chart.getElementsAtEventForMode(event, "point", { intersect: true }) : [];
        location.assign(links[column.index] + (bar ? `&decision=${series[bar.datasetIndex].name}` : ""));
      },
    },
  });
}

const drawAll = () => document.querySelectorAll("canvas[data-chart]").forEach(draw);
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.addEventListener("change", drawAll);
addEventListener("DOMContentLoaded", drawAll);

// A short range that ends now keeps itself up to date, except under the pointer or the keyboard's focus.
const REFRESH_MS = 3000;
const PATIENCE_MS = 15000;
let refreshed = new Date();

async function freshFigures() {
  const answer = await fetch(location, { signal: AbortSignal.timeout(PATIENCE_MS) });
  return new DOMParser().parseFromString(await answer.text(), "text/html").querySelector("[data-figures]");
}

function markStale(figures) {
  const warning = figures.querySelector("[data-stale]");
  const time = refreshed.toISOString().slice(11, 19);
  warning.textContent = `These figures are from ${time} UTC and cannot be refreshed. Customs or its store has stopped, or you were signed out.`;
  warning.role = "alert";
  warning.hidden = false;
  figures.classList.add("stale");
  figures.querySelector("[data-lag]").textContent = "–";
}

async function refresh() {
  const shown = document.querySelector("[data-live]");
  if (!shown) return;
  if (!document.hidden) {
    const fresh = await freshFigures().catch(() => null);
    const inUse = shown.querySelector(":is(a, canvas):hover, :focus, details[open]");
    if (!fresh) {
      markStale(shown);
    } else if (!inUse || shown.matches(".stale") || fresh.querySelector("[role=alert]")) {
      for (const canvas of shown.querySelectorAll("canvas")) Chart.getChart(canvas).destroy();
      shown.replaceWith(fresh);
      refreshed = new Date();
      drawAll();
    }
  }
  setTimeout(refresh, REFRESH_MS);
}
setTimeout(refresh, REFRESH_MS);

addEventListener("click", (event) => {
  const { target } = event;
  if (target.matches("[data-theme-switch]")) {
    const dark = root.dataset.theme ? root.dataset.theme === "dark" : prefersDark.matches;
    localStorage.theme = root.dataset.theme = dark ? "light" : "dark";
    drawAll();
  } else if (target.matches("[data-tick-all]")) {
    for (const box of target.form.querySelectorAll("[name=id]")) box.checked = target.checked;
  } else if (target.matches("[data-confirm]")) {
    if (!confirm(target.dataset.confirm)) event.preventDefault();
  } else if (!target.closest("a, input, button") && !String(getSelection())) {
    target.closest("tr")?.querySelector("a.open")?.click();
  }
});

// Keeps blank fields out of the address, so that a filter is short enough to share.
addEventListener("formdata", ({ target, formData }) => {
  if (target.method !== "get") return;
  for (const [name, value] of [...formData]) if (!value) formData.delete(name);
}, true);

// A page offers the people who called of late. Typing asks for all whose names fit.
const TYPING_MS = 250;
let typing;
addEventListener("input", ({ target }) => {
  if (target.list?.id !== "known-person") return;
  clearTimeout(typing);
  typing = setTimeout(async () => {
    const address = `/people.json?${new URLSearchParams({ part: target.value })}`;
    const people = await fetch(address).then((answer) => answer.json()).catch(() => null);
    if (people) target.list.replaceChildren(...Object.entries(people).map(([id, name]) => new Option(name, id)));
  }, TYPING_MS);
});
