// State that persists across reloads, in sessionStorage: it is per tab, and is deleted when the tab closes.

export const loadState = (name) => JSON.parse(sessionStorage.getItem(name));

export function saveState(name, value) {
  try {
    sessionStorage.setItem(name, JSON.stringify(value));
  } catch {
    sessionStorage.removeItem(name); // over the storage quota, and the previous value would be stale
  }
}
