// Builds elements and keeps them up to date. A string only ever becomes a text node or an attribute's value.

const SVG_TAGS = new Set(["svg", "g", "path", "circle", "rect", "text", "title"]);
const HANDLERS = ["onclick", "onkeydown"];

/** `h("td.number", {title}, child, ...)`. The properties are optional, and false or null children are left out. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  const properties = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(properties)) {
    if (value === false || value == null) continue;
    if (name === "class") classes.push(value);
    else if (name === "style") Object.assign(element.style, value);
    else if (name.startsWith("on")) element[name] = value;
    else element.setAttribute(name, value);
  }
  if (classes.length) element.setAttribute("class", classes.join(" "));
  for (const child of present(rest)) element.append(child);
  return element;
}

/** Give `parent` these children, changing only what differs, so that focus, selection and scrolling survive a poll. */
export function update(parent, ...children) {
  reconcile(parent, present(children).map((child) => (child instanceof Node ? child : new Text(child))));
}

function present(children) {
  return children.flat(Infinity).filter((child) => child !== false && child != null && child !== "");
}

function reconcile(parent, wanted) {
  const had = [...parent.childNodes];
  for (const old of had.slice(wanted.length)) old.remove();
  wanted.forEach((fresh, index) => {
    const old = had[index];
    if (!old) parent.append(fresh);
    else if (old.nodeName !== fresh.nodeName || old.dataset?.key !== fresh.dataset?.key) old.replaceWith(fresh);
    else if (old instanceof Text) old.data === fresh.data || (old.data = fresh.data);
    else {
      copyProperties(old, fresh);
      reconcile(old, [...fresh.childNodes]);
    }
  });
}

function copyProperties(old, fresh) {
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) === value) continue;
    if (name === "style") old.style.cssText = value; // The policy forbids setting the attribute.
    else old.setAttribute(name, value);
  }
  for (const name of HANDLERS) old[name] = fresh[name];
}
