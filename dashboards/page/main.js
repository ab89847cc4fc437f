// Chooses the view that the address names, and keeps it fresh. A view has an `element`, a `title`,
// `refresh()` to fetch and show, `draw()` to show again, and perhaps `destroy()`.

import { Refusal } from "./api.js";
import { CompareView } from "./compare.js";
import { fill } from "./dom.js";
import { sentence } from "./format.js";
import { ListView } from "./list.js";
import { RunView } from "./run.js";
import { backLink, emptyState } from "./widgets.js";

const REFRESH_MS = 1000;

const main = document.querySelector("main");
const trouble = document.querySelector("#trouble");
const themeButton = document.querySelector("#theme");
const darkSystem = matchMedia("(prefers-color-scheme: dark)");
let view;

function applyTheme() {
  const theme = localStorage.getItem("theme") ?? (darkSystem.matches ? "dark" : "light");
  document.documentElement.dataset.theme = theme;
  fill(themeButton, theme === "dark" ? "Light theme" : "Dark theme");
  view?.draw();
}

// The token comes after the #, which no request carries, and leaves the address at once.
function readAddress() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  const runs = parameters.get("runs");
  if (parameters.has("token")) {
    localStorage.setItem("token", parameters.get("token"));
    history.replaceState(null, "", runs ? `#runs=${runs}` : location.pathname);
  }
  return [...new Set(runs?.split(",").filter(Boolean))];
}

function showRefusal({ status, message }) {
  const needsToken =
    "Run `bt dashboard`, and open the address that it prints. Each start of the coordinator makes a new one.";
  main.replaceChildren(
    status === 401
      ? emptyState("This page needs its token", needsToken)
      : emptyState("Nothing to show", `${sentence(message)}.`, backLink()),
  );
}

// Returns whether another try could help.
async function refresh(current) {
  try {
    await current.refresh();
    fill(trouble);
    if (current === view) document.title = `${current.title} – BluTrain`;
  } catch (error) {
    if (error instanceof Refusal && error.status < 500) {
      if (current === view) showRefusal(error);
      return false;
    }
    const isLost = error instanceof Refusal || /fetch|network|load/i.test(error.message);
    if (!isLost) reportError(error);
    fill(
      trouble,
      isLost
        ? "The coordinator does not answer. Jobs go on; bt dashboard starts it."
        : error.message,
    );
  }
  return true;
}

async function navigate() {
  const ids = readAddress();
  view?.destroy?.();
  const current =
    ids.length > 1 ? new CompareView(ids) : ids.length ? new RunView(ids[0]) : new ListView();
  view = current;
  main.replaceChildren(current.element);
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
  while (current === view && (await refresh(current))) {
    await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
    await new Promise(requestAnimationFrame); // which a hidden tab never gets
  }
}

themeButton.addEventListener("click", () => {
  localStorage.setItem(
    "theme",
    document.documentElement.dataset.theme === "dark" ? "light" : "dark",
  );
  applyTheme();
});
darkSystem.addEventListener("change", applyTheme);
addEventListener("hashchange", navigate);
addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key !== "/" || !search || event.target === search) return;
  event.preventDefault();
  search.focus();
});
applyTheme();
navigate();
