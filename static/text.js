/** Make a change to a scrolling box, and follow its end unless the reader has scrolled up. */
export function followingEnd(box, change) {
  const following = box.scrollHeight - box.scrollTop - box.clientHeight < 24;
  change();
  if (following) box.scrollTop = box.scrollHeight;
}
