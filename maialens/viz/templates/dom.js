// Making elements. Data only ever becomes text nodes and attribute values, never markup.

/** @type {WeakMap<Node, string[]>} The names of each element's handlers. */
const handlerNames = new WeakMap();

/** @param {Child} child @returns {(Node | string)[]} */
function nodesOf(child) {
  if (Array.isArray(child)) return child.flatMap(nodesOf);
  // An empty text holds the place of a hidden part, so that `morph` still pairs its neighbours.
  return [child instanceof Node ? child : String(child === false ? "" : (child ?? ""))];
}

/** @param {string} namespace */
function maker(namespace) {
  /** @param {string} tag @param {Attributes} attributes @param {Child[]} children */
  return (tag, attributes, ...children) => {
    const node = /** @type {HTMLElement} */ (document.createElementNS(namespace, tag));
    for (const [name, value] of Object.entries(attributes)) {
      if (typeof value === "function") {
        // A handler that returned false would cancel its event, so what it returns is dropped.
        Reflect.set(node, name, (/** @type {Event} */ event) => void value(event));
        handlerNames.set(node, [...(handlerNames.get(node) ?? []), name]);
      } else if (value !== null && value !== undefined) {
        if (typeof value !== "boolean" || name.startsWith("aria-"))
          node.setAttribute(name, `${value}`);
        else node.toggleAttribute(name, value);
      }
    }
    node.append(...nodesOf(children));
    return node;
  };
}

export const html = maker("http://www.w3.org/1999/xhtml");
export const svg = maker("http://www.w3.org/2000/svg");

/** @param {string} selector */
export const find = (selector) => /** @type {HTMLElement} */ (document.querySelector(selector));

/** @param {Element} element @param {Child[]} children */
export const fill = (element, ...children) => element.replaceChildren(...nodesOf(children));

/**
 * Make a node on the page equal to a new one, in place, so that focus and scrolling survive.
 * @param {ChildNode} shown @param {ChildNode} wanted
 */
export function morph(shown, wanted) {
  if (shown instanceof Text && wanted instanceof Text) {
    if (shown.data !== wanted.data) shown.data = wanted.data;
    return;
  }
  const areElements = shown instanceof Element && wanted instanceof Element;
  if (!areElements || shown.tagName !== wanted.tagName || shown.id !== wanted.id) {
    shown.replaceWith(wanted);
    return;
  }
  const [had, wants] = [[...shown.childNodes], [...wanted.childNodes]];
  for (const [i, child] of had.entries()) {
    if (i < wants.length) morph(child, wants[i]);
    else child.remove();
  }
  shown.append(...wants.slice(had.length));
  copyAttributes(shown, wanted);
}

/** @param {Element} shown @param {Element} wanted */
function copyAttributes(shown, wanted) {
  const isNewValue = shown.getAttribute("value") !== wanted.getAttribute("value");
  for (const name of shown.getAttributeNames()) {
    // The browser itself marks a dialog as open.
    if (!wanted.hasAttribute(name) && name !== "open") shown.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
  const names = handlerNames.get(wanted) ?? [];
  for (const name of [...(handlerNames.get(shown) ?? []), ...names]) {
    Reflect.set(shown, name, Reflect.get(wanted, name));
  }
  handlerNames.set(shown, names);
  // What is being typed into a field stays, until the page gives the field another value.
  const isTypedIn = shown.matches("input:focus") && !isNewValue;
  const value = wanted.getAttribute("value");
  if (value !== null && !isTypedIn && Reflect.get(shown, "value") !== value) {
    Reflect.set(shown, "value", value);
  }
  if (shown instanceof HTMLInputElement) shown.checked = wanted.hasAttribute("checked");
}

/**
 * The second click of a double click does nothing, since it would land on whatever has taken the
 * button's place.
 * @param {Child} label @param {(event: MouseEvent) => unknown} act @param {Attributes} attributes
 */
export function button(label, act, attributes = {}) {
  const onclick = (/** @type {MouseEvent} */ event) => event.detail < 2 && act(event);
  return html("button", { type: "button", onclick, ...attributes }, label);
}

/** A button that copies a text, and says so. @param {string} label @param {string} text */
export function copyButton(label, text, confirmation = "Copied") {
  const copy = (/** @type {MouseEvent} */ event) => {
    const pressed = /** @type {HTMLElement} */ (event.currentTarget);
    // A page that is opened from disk, or in a notebook, may have no `navigator.clipboard`.
    const field = /** @type {HTMLTextAreaElement} */ (
      html("textarea", { style: "position: fixed; opacity: 0" }, text)
    );
    pressed.after(field);
    field.select();
    const isCopied = document.execCommand("copy");
    field.remove();
    pressed.focus();
    // Beside the button, where a repaint of the page does not reach it.
    const { left, bottom } = pressed.getBoundingClientRect();
    const style = `position: fixed; z-index: 9999; left: ${left}px; top: ${bottom}px; padding: 2px 8px;
      border-radius: 4px; background: #1d2329; color: white; font: 13px system-ui, sans-serif`;
    const note = html("div", { role: "status", style }, isCopied ? confirmation : "Could not copy");
    document.body.append(note);
    setTimeout(() => note.remove(), 1500);
  };
  return button(label, copy, { class: "quiet" });
}

/** A name that may wrap after its underscores. @param {string | null} name */
export const breakable = (name) =>
  name?.split(/(?<=_)/).map((part, i) => [i > 0 && html("wbr", {}), part]);

/** Hand the user a file. @param {string} name @param {string} content */
export function download(name, content) {
  html("a", { download: name, href: URL.createObjectURL(new Blob([content])) }).click();
}

/** @param {number} x */
export const percent = (x, digits = 0) => `${(100 * x).toFixed(digits)}%`;

/** @param {number} x */
export const signed = (x) =>
  Math.abs(x) < 0.005 ? "0.00" : `${x < 0 ? "−" : "+"}${Math.abs(x).toFixed(2)}`;

/** @param {number} x */
export const signedPercent = (x, digits = 0) =>
  `${x < 0 ? "−" : "+"}${percent(Math.abs(x), digits)}`;

/** @param {number} n */
export const count = (n) => n.toLocaleString("en");

/** @param {number} n */
export const range = (n) => [...Array(n).keys()];

/** @param {number[]} numbers */
export const sum = (numbers) => numbers.reduce((total, x) => total + x, 0);
