// The Jupyter server drops the connection on a message above 10 MiB, so a log goes in slices.
const SLICE = 4 * 2 ** 20;
const TYPING_PAUSE_MS = 250;

function render({ model, el }) {
  el.innerHTML = model.get("form");
  const [text, file, shell, status] = ["textarea", "input", "select", "[role=alert]"].map((selector) =>
    el.querySelector(selector),
  );
  let log = null;
  let timer;

  async function send(sending, start) {
    const end = Math.min(start + SLICE, sending.blob.size);
    const { id, name, blob } = sending;
    status.textContent = "";
    try {
      const slice = await blob.slice(start, end).arrayBuffer();
      if (sending === log) model.send({ id, name, start, size: blob.size, shell: shell.value }, undefined, [slice]);
    } catch (error) {
      status.textContent = `Cannot read ${name}: ${error.message}`;
    }
  }
  function begin(blob, name) {
    clearTimeout(timer);
    log = { id: Math.random(), blob, name };
    send(log, 0);
  }
  function open(chosen) {
    text.value = "";
    begin(chosen, chosen.name);
  }

  text.oninput = () => {
    clearTimeout(timer);
    file.value = "";
    log = { blob: new Blob([text.value]), name: "" };
    timer = setTimeout(() => begin(log.blob, log.name), TYPING_PAUSE_MS);
  };
  text.ondragover = (event) => event.preventDefault();
  text.ondrop = (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    event.stopPropagation();
    open(event.dataTransfer.files[0]);
  };
  file.onclick = () => (file.value = ""); // so that choosing the same file again reads it again
  file.onchange = () => file.files.length && open(file.files[0]);
  shell.value = model.get("shell");
  shell.onchange = () => log && begin(log.blob, log.name);
  model.on("msg:custom", ({ id, next }) => id === log?.id && send(log, next));
}
