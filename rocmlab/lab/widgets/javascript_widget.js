// This follows a widget's own script, and gives its `render` the model of the box around it.
export default {
  async render({ model: own, el }) {
    const carrier = await own.widget_manager.get_model(own.get("carrier"));
    const model = Object.fromEntries(["get", "set", "save_changes", "send"].map((name) => [name, carrier[name].bind(carrier)]));
    model.on = (event, listener) => carrier.on(event, listener, el);
    const end = render({ model, el });
    return () => {
      carrier.off(null, null, el);
      end?.();
    };
  },
};
