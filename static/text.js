const last = new WeakMap(); // of each box: its width, and whether it was following

/** Make a change to a scrolling box, and follow its end unless the reader has scrolled up. */
export function followingEnd(box, change) {
  const width = box.clientWidth;
  const before = last.get(box);
  // A new width moves the end, which is not the reader's doing.
  const following =
    before && before.width !== width
      ? before.following
      : box.scrollHeight - box.scrollTop - box.clientHeight < 24;
  change();
  if (following) box.scrollTop = box.scrollHeight;
  last.set(box, { width, following });
}

const BYTES = /^(?:<0x[0-9A-F]{2}>)+$/; // how a token that is no whole text is spelled
const bytesOf = (text) =>
  BYTES.test(text)
    ? text.match(/(?<=0x)../g).map((hex) => parseInt(hex, 16))
    : [...new TextEncoder().encode(text)];
const decode = (bytes) => new TextDecoder().decode(new Uint8Array(bytes));

export const joinTokens = (texts) => decode(texts.flatMap(bytesOf));

/** The characters that the token `at` is part of, if it is bytes. */
export function charactersOf(texts, at) {
  if (!BYTES.test(texts[at])) return "";
  const before = texts.slice(Math.max(0, at - 3), at).flatMap(bytesOf);
  const bytes = [...before, ...texts.slice(at, at + 4).flatMap(bytesOf)];
  const continues = (place) => bytes[place] >> 6 === 2;
  let [start, end] = [before.length, before.length + bytesOf(texts[at]).length];
  while (continues(start) && start) start--;
  while (continues(end)) end++;
  return decode(bytes.slice(start, end)).replaceAll("\uFFFD", "").trim();
}
