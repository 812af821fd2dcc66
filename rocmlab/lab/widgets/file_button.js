function render({ model, el }) {
  const { name, about, remark } = model.get("words");
  const add = (tag, properties) => Object.assign(el.appendChild(document.createElement(tag)), properties);
  el.classList.add("rl", "rl-file");
  const message = add("span", { className: "rl-dim", role: "status" });
  const link = add("a", { className: "rl-button", hidden: true });
  const button = add("button", { className: "rl-button", textContent: name, title: about });

  const say = (text) => {
    URL.revokeObjectURL(link.href);
    message.textContent = text;
    link.hidden = true;
  };
  button.onclick = () => {
    say("Writing…");
    model.send({});
  };
  model.on("change:edition", () => say(""));
  model.on("msg:custom", (file, buffers) => {
    say(file.problem ?? `Saved in the notebook's folder. ${remark}`);
    if (file.problem) return;
    message.title = file.folder;
    const href = URL.createObjectURL(new Blob(buffers));
    Object.assign(link, { href, download: file.name, textContent: `Download ${file.name}`, hidden: false });
  });
}
