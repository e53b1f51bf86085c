// DOM helpers. Every element is created here, and strings become text nodes, so no text is parsed as markup.

export const $ = (id) => document.getElementById(id);

export function createElement(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

// `replaceChildren(...children)` overflows the stack if there are very many children.
export function setChildren(parent, children) {
  const fragment = document.createDocumentFragment();
  for (const child of children) fragment.append(child);
  parent.replaceChildren(fragment);
}

// Notify listeners of a programmatic change as if the user had typed it.
export const dispatchInputEvent = (node) => node.dispatchEvent(new Event("input", { bubbles: true }));

// Implement the WAI-ARIA tabs pattern: one tab stop, and arrow keys to switch tabs.
export function initTabs(tabList, onSelect) {
  const tabs = [...tabList.children];
  const selectTab = (selectedTab) => {
    for (const tab of tabs) {
      tab.ariaSelected = tab === selectedTab;
      tab.tabIndex = tab === selectedTab ? 0 : -1;
      $(tab.getAttribute("aria-controls")).hidden = tab !== selectedTab;
    }
    onSelect(selectedTab.id.replace("tab-", ""));
  };
  for (const tab of tabs) tab.addEventListener("click", () => selectTab(tab));
  tabList.addEventListener("keydown", (event) => {
    const index = tabs.indexOf(event.target);
    const nextIndex = { ArrowLeft: index - 1, ArrowRight: (index + 1) % tabs.length, Home: 0, End: -1 }[event.key];
    if (nextIndex === undefined) return;
    event.preventDefault();
    selectTab(tabs.at(nextIndex));
    tabs.at(nextIndex).focus();
  });
  selectTab(tabs[0]);
  return (name) => selectTab($(`tab-${name}`));
}
