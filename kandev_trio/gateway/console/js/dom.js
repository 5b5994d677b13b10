// Every node of the page is made here, from text. Nothing is ever parsed as markup.

/** `h("a.link", {href, onclick}, "text")`. Attributes and children that are null or false are left out. */
export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (isPresent(value)) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, ...children);
}

export function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (isPresent(child) && child !== "") element.append(child);
  return element;
}

/** Like `fill`, but it changes the nodes that are there, so that a selection, the focus and scrolling stay. Listeners do too. */
export function refill(element, ...children) {
  adopt(element, h("div", {}, children));
}

function adopt(node, model) {
  const [had, wanted] = [[...node.childNodes], [...model.childNodes]];
  for (const extra of had.slice(wanted.length)) extra.remove();
  wanted.forEach((want, index) => {
    const has = had[index];
    if (!has) return node.append(want);
    if (has.isEqualNode(want)) return;
    if (has.nodeName !== want.nodeName) return has.replaceWith(want);
    if (has instanceof Text) {
      const [before, after] = [has.data, want.data];
      let same = 0;
      while (same < before.length && before[same] === after[same]) same++;
      return has.replaceData(same, before.length, after.slice(same));
    }
    for (const name of has.getAttributeNames()) if (!want.hasAttribute(name)) has.removeAttribute(name);
    for (const { name, value } of want.attributes) has.setAttribute(name, value);
    adopt(has, want);
  });
}

const isPresent = (value) => value !== null && value !== undefined && value !== false;

const shown = new WeakMap();

/** Refill only when `state` has changed, so that focus and selection outlive other updates. */
export function show(element, state, render, put = fill) {
  const signature = JSON.stringify(state);
  if (shown.get(element) === signature) return;
  shown.set(element, signature);
  put(element, render());
}

/** Make these the children, touching only those that are out of place. */
export function arrange(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  const focused = document.activeElement;
  let next = parent.firstChild;
  for (const child of children) {
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  }
  if (focused !== document.activeElement && focused?.isConnected) focused.focus({ preventScroll: true });
}

/** A phone draws no scrollbar, so a box says for itself that it has more below. */
export function withScrollHint(box) {
  const update = () => box.classList.toggle("has-more", box.scrollHeight - box.scrollTop - box.clientHeight > 8);
  const sizes = new ResizeObserver(update);
  for (const element of [box, ...box.children]) sizes.observe(element);
  box.addEventListener("scroll", update);
  box.classList.add("scrolls");
  return box;
}

const CIRCLE = "M8 14.25a6.25 6.25 0 1 0 0-12.5 6.25 6.25 0 0 0 0 12.5Z";
const ICONS = {
  back: "M10 3 5 8l5 5",
  chevron: "m6 4 4 4-4 4",
  down: "M8 3v10M4 9l4 4 4-4",
  plus: "M8 3v10M3 8h10",
  check: "m3 8.5 3.2 3L13 4.5",
  cross: "m4 4 8 8M12 4l-8 8",
  dash: "M4 8h8",
  circle: CIRCLE,
  done: `${CIRCLE}M5.5 8.2l1.8 1.7 3.2-3.6`,
  clock: `${CIRCLE}M8 5v3.2l2 1.3`,
  pause: `${CIRCLE}M6.5 6v4M9.5 6v4`,
  error: `${CIRCLE}M8 5v3.5M8 11v.01`,
  spinner: "M14.25 8A6.25 6.25 0 1 1 8 1.75",
  warning: "M8 2 1.5 13.5h13ZM8 6.5v3M8 11.5v.01",
  shield: "M8 1.75 2.75 3.75v4c0 3 2.25 5.5 5.25 6.5 3-1 5.25-3.5 5.25-6.5v-4ZM8 5.25v3M8 10.5v.01",
  archive: "M1.75 2.75h12.5v3H1.75ZM2.75 5.75v7.5h10.5v-7.5M6.5 8.5h3",
  folder: "M1.75 3.25h4l1.5 2h7v7.5H1.75Z",
  branch: "M4.5 2v8.5a1.75 1.75 0 1 0 .01 0M11.5 5.5a1.75 1.75 0 1 0-.01 0c0 3-7 1.5-7 5",
};

export function icon(name) {
  const namespace = "http://www.w3.org/2000/svg";
  const svg = document.createElementNS(namespace, "svg");
  svg.setAttribute("viewBox", "0 0 16 16");
  svg.setAttribute("aria-hidden", "true");
  svg.setAttribute("class", `icon icon-${name}`);
  svg.appendChild(document.createElementNS(namespace, "path")).setAttribute("d", ICONS[name]);
  return svg;
}

export function button(selector, label, onclick, attributes) {
  return h(`button${selector}`, { type: "button", onclick, ...attributes }, label);
}

/** Its label on a wide screen, and only its icon on a phone. */
export function compactButton(selector, label, symbol, onclick, attributes) {
  return button(`.compact${selector}`, [icon(symbol), h("span", {}, label)], onclick, { "aria-label": label, ...attributes });
}

/** The API's messages put a command in backticks, or at their end after a colon. */
export function withCode(text) {
  const parts = text.replace(/: (kandev-trio [^`\n]+)$/, ": `$1`").split(/`([^`\n]+)`/);
  return parts.map((part, index) => (index % 2 ? h("code", {}, part) : part));
}
