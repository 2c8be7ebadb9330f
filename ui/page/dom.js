// The only way in which the page makes elements. Strings become text nodes, so that nothing from a
// job is ever read as HTML.

// `name` is a tag with classes, as in "td.number". A plain object sets properties, and a child that
// is null, false or empty is left out.
export function element(name, ...parts) {
  const [tag, ...classes] = name.split(".");
  const made = document.createElement(tag);
  made.classList.add(...classes.filter(Boolean));
  for (const part of parts.flat(Infinity).filter(Boolean)) {
    if (part.constructor === Object) {
      const { style, dataset, ...properties } = part;
      Object.assign(made, properties);
      Object.assign(made.dataset, dataset);
      Object.assign(made.style, style);
    } else {
      made.append(part);
    }
  }
  return made;
}

// Leaves the children alone if the new ones look the same, which keeps the user's selection.
export function fill(parent, ...children) {
  const made = element("div", ...children).childNodes;
  const old = parent.childNodes;
  if (made.length === old.length && [...made].every((node, i) => node.isEqualNode(old[i]))) return;
  parent.replaceChildren(...made);
}

export function card(id, title, controls, ...body) {
  const heading = element("div.heading", element("h2", title), controls);
  return element("section.card", { id }, heading, body);
}

// A heading that ends with ">" is that of a column of numbers.
export function table(headings, rows) {
  const cell = (text) => element(text.endsWith(">") ? "th.number" : "th", text.replace(/>$/, ""));
  return element("table", element("thead", element("tr", headings.map(cell))), element("tbody", rows));
}

export const swatch = (tone) => element(`i.swatch.${tone}`);
export const note = (...text) => element("p.note", text);
