// Save, Export and Open. The server only converts: it keeps nothing.

function download(text, type, run, suffix) {
  const words = run.label.toLowerCase().match(/[\p{L}\p{M}\p{N}]+/gu) ?? [];
  const link = document.createElement("a");
  link.download = `${["dssd", ...words.slice(0, 5)].join("-")}.${suffix}`;
  link.href = URL.createObjectURL(new Blob([text], { type }));
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

export function connectFiles(viewer) {
  viewer
    .find(".save")
    .addEventListener("click", () =>
      download(viewer.current.saved, "application/json", viewer.current, "json"),
    );
  if (!viewer.server) return;

  viewer.find(".export").addEventListener("click", async () => {
    const run = viewer.current;
    const answer = await viewer.call("export", run.saved);
    if (answer) download(answer.html, "text/html", run, "html");
  });
  const input = viewer.find(".file");
  viewer.find(".open").addEventListener("click", () => input.click());
  input.addEventListener("change", async () => {
    const [file] = input.files;
    if (!file) return;
    if (file.size > input.dataset.limit) {
      const [size, limit] = [file.size, input.dataset.limit].map((bytes) => bytes / 1e6);
      viewer.complain(`This file has ${size.toFixed(1)} MB, and the limit is ${limit}.`);
    } else {
      // As bytes, so that the server reads the file exactly as Python does.
      const reader = new FileReader();
      reader.readAsDataURL(file);
      await viewer.busy(new Promise((done) => (reader.onloadend = done)));
      const view = await viewer.call("open_saved", reader.result?.split(",")[1] ?? "");
      if (view) viewer.open(view);
    }
    input.value = "";
  });
}
