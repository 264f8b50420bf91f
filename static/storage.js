// What the browser keeps across reloads (see docs/formats.md): runs, and the form's values.
// Nothing is ever dropped to make room. What does not fit is refused, and the visitor is told.

const MAX_BYTES = 100e6; // of all runs
const FORM = "dssd-form";
const STORES = ["list", "saved"]; // a run's line in the list, and its saved form, under one id

const result = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

let opening;
function database() {
  const request = indexedDB.open("dssd", 1);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("list", { keyPath: "id", autoIncrement: true });
    request.result.createObjectStore("saved");
  };
  return result(request);
}

/** Other tabs wait their turn, and the work is done whole or not at all. */
async function transact(mode, work) {
  const transaction = (await (opening ??= database())).transaction(STORES, mode);
  const committed = new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
  const stores = STORES.map((name) => transaction.objectStore(name));
  return (await Promise.all([work(...stores), committed]))[0];
}

export const keptRuns = {
  list: () => transact("readonly", (list) => result(list.getAll())),
  read: (id) => transact("readonly", (_, texts) => result(texts.get(id))),

  /** Resolves to the run's id. Given an id, it takes that run's place. */
  write: ({ label, brief, settings, turn, saved }, id) =>
    transact("readwrite", async (list, texts) => {
      const bytes = new Blob([saved]).size;
      const others = (await result(list.getAll())).filter((each) => each.id !== id);
      if (others.reduce((sum, each) => sum + each.bytes, bytes) > MAX_BYTES) {
        throw new Error(`it keeps ${MAX_BYTES / 1e6} MB of runs at most`);
      }
      const key = await result(list.put({ label, brief, settings, turn, bytes, ...(id && { id }) }));
      texts.put(saved, key);
      return key;
    }),

  remove: (id) => transact("readwrite", (...stores) => stores.map((store) => store.delete(id))),
};

export async function clearAll() {
  await transact("readwrite", (...stores) => stores.map((store) => store.clear()));
  localStorage.removeItem(FORM);
}

export function writeForm(fields, values) {
  const named = fields.map(({ name, choices }, at) => [
    name,
    // What is unticked, so that a choice that is new at the next visit starts out ticked.
    Array.isArray(values[at]) ? { off: choices.filter((c) => !values[at].includes(c)) } : values[at],
  ]);
  localStorage.setItem(FORM, JSON.stringify(Object.fromEntries(named)));
}

/** Undefined for a field that is not kept, or whose choice the server no longer offers. */
export function readForm(fields) {
  const kept = JSON.parse(localStorage.getItem(FORM)) ?? {};
  return fields.map(({ name, choices }) => {
    const value = kept[name];
    if (value?.off) return choices.filter((choice) => !value.off.includes(choice));
    return !choices.length || choices.includes(value) ? value : undefined;
  });
}
