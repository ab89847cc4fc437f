// Every element is built here, and strings only ever become text nodes: never markup.

const SVG_TAGS = new Set(["svg", "polyline"]);

// h("a.button", {href, onclick}, ...children). Children may be nested lists, or null or false.
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  element.append(...present(children));
  return element;
}

function present(children) {
  return children.flat(Infinity).filter((child) => child != null && child !== false);
}

// Replaces an element's children only if they differ, so that focus and selected text survive.
export function fill(element, ...children) {
  const next = h("div", null, children);
  const same = (node, i) => node.isEqualNode(element.childNodes[i]);
  if (next.childNodes.length !== element.childNodes.length || ![...next.childNodes].every(same)) {
    element.replaceChildren(...next.childNodes);
  }
}

export function themeColour(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}
