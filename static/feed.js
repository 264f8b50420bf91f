// Applies a feed (see render/feed.py) to its target, each line once.

/** Returns the function to call with the whole feed whenever it changes. */
export function follow(target) {
  let current = 0;
  let applied = 0;
  return (feed) => {
    if (!feed) return;
    const start = feed.indexOf("\n") + 1;
    const number = Number(feed.slice(0, start));
    if (number < current) return; // a late message from a run that has been replaced
    if (number > current) [current, applied] = [number, start];
    for (const line of feed.slice(applied).split("\n").slice(0, -1)) {
      const [action, ...values] = JSON.parse(line);
      target[action](...values);
      applied += line.length + 1;
    }
  };
}
