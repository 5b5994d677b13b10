// The browser's storage. What it will not take, being blocked or full, is kept until the page goes.

function store(area) {
  const refused = new Map();
  const works = (change) => {
    try {
      change(window[area]);
      return true;
    } catch {
      return false;
    }
  };
  return {
    get(name) {
      let text = refused.get(name) ?? null;
      if (text === null) works((storage) => (text = storage.getItem(keyOf(name))));
      return text;
    },
    set(name, text) {
      if (works((storage) => storage.setItem(keyOf(name), text))) return void refused.delete(name);
      this.remove(name); // Or a reload would bring back an older value.
      refused.set(name, text);
    },
    remove(name) {
      refused.delete(name);
      works((storage) => storage.removeItem(keyOf(name)));
    },
  };
}

/** Behind a proxy, several daemons share one origin, each under its own path. */
export const keyOf = (name) => `kandev-trio${location.pathname.slice(0, -1)}.${name}`;

/** Shared by the tabs. Unlike a cookie, it belongs to this port alone. */
export const browserStore = store("localStorage");
export const tabStore = store("sessionStorage");
