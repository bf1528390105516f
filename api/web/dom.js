// Every element is made here, and strings become text nodes, so nothing that a model writes is ever parsed as HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const formatCount = (count) => count.toLocaleString("en");

export function formatBytes(bytes) {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${(bytes / 1024 ** power).toFixed(power < 3 ? 0 : 1)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

/** A bar of named amounts and its legend. What they leave of `total` stays empty. */
export function stackedBar(amounts, total, format) {
  const bar = element("div", { className: "bar" });
  const legend = element("ul", { className: "legend" });
  Object.entries(amounts).forEach(([name, amount], index) => {
    const className = `series-${index}`;
    const segment = element("span", { className, title: `${name} ${format(amount)}` });
    segment.style.width = `${(100 * amount) / total}%`;
    bar.append(segment);
    if (amount > 0) legend.append(element("li", {}, element("i", { className }), `${name} ${format(amount)}`));
  });
  return [bar, legend];
}
