// Creates and patches DOM nodes. Strings always become text nodes and are never parsed as HTML.

export const getById = (id) => document.getElementById(id);

const flattenChildren = (children) => [children].flat(Infinity).filter(Boolean);

// Falsy attribute values and children are skipped.
export function createElement(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "onclick") node.onclick = value;
    else if (value) node.setAttribute(name, value);
  }
  node.append(...flattenChildren(children));
  return node;
}

// Patches the children of `target` to match `content`, preserving focus, selection and scroll position.
// `data-key` identifies a node among its siblings. Returns the inserted nodes.
export function render(target, content) {
  const focused = target.contains(document.activeElement) && document.activeElement;
  const focusedRow = focused && focused.closest("li");
  const list = focusedRow?.parentNode;
  const rowIndex = list && [...list.children].indexOf(focusedRow);
  const insertedNodes = patchChildren(target, [...createElement("div", {}, content).childNodes]);
  if (focused && focused !== document.activeElement) {
    // Focus the link of the row now at that index, not its button, so that a second Enter does not rate it.
    const successor = list?.isConnected && (list.children[rowIndex] ?? list.lastElementChild)?.querySelector("a");
    (focused.isConnected ? focused : successor || target.querySelector("[tabindex]"))?.focus({ preventScroll: true });
  }
  return insertedNodes;
}

function patchChildren(parent, newChildren) {
  const getKey = (node) => `${node.nodeName} ${node.dataset?.key ?? node.id ?? ""}`;
  const unmatchedByKey = new Map();
  for (const node of parent.childNodes) unmatchedByKey.set(getKey(node), [...(unmatchedByKey.get(getKey(node)) ?? []), node]);
  const reusedNodes = newChildren.map((node) => unmatchedByKey.get(getKey(node))?.shift());
  for (const node of [...unmatchedByKey.values()].flat()) node.remove();
  return newChildren.flatMap((newNode, index) => {
    const node = reusedNodes[index] ?? newNode;
    if (parent.childNodes[index] !== node) parent.insertBefore(node, parent.childNodes[index] ?? null);
    return reusedNodes[index] ? patchNode(node, newNode) : [node];
  });
}

function patchNode(node, newNode) {
  if (node instanceof Text) {
    if (node.data !== newNode.data) node.data = newNode.data;
    return [];
  }
  if (node.open) newNode.open = true; // keep an expanded <details> open
  for (const name of node.getAttributeNames()) if (!newNode.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of newNode.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  node.onclick = newNode.onclick;
  return patchChildren(node, [...newNode.childNodes]);
}
