// Shows the server's HTML, and reports what the user does to elements that have data-act.

// Changes only what differs, so that the focus, typed text and scroll positions stay.
function morph(old, fresh) {
  const olds = [...old.childNodes], news = [...fresh.childNodes]
  olds.slice(news.length).forEach((node) => node.remove())
  news.forEach((node, at) => {
    const kept = olds[at]
    if (!kept) return old.append(node)
    if (kept.isEqualNode(node)) return
    if (!node.dataset || kept.nodeName !== node.nodeName || kept.dataset.key !== node.dataset.key)
      return kept.replaceWith(node)
    const value = node.getAttribute("value"), changed = value !== kept.getAttribute("value")
    for (const { name } of [...kept.attributes]) if (!node.hasAttribute(name)) kept.removeAttribute(name)
    for (const { name, value } of node.attributes)
      if (kept.getAttribute(name) !== value) kept.setAttribute(name, value)
    morph(kept, node)
    const inUse = kept.matches(":focus, :active") && (kept.isEdited || kept.type === "range")
    if (changed && !inUse) kept.value = value
  })
}

// The event on which an element acts. A box with data-enter acts on every Enter, and only then.
function trigger(element) {
  if ("enter" in element.dataset) return "keydown"
  if (element.type === "range") return "input"
  return element.matches("input, select") ? "change" : "click"
}

export function render({ model }) {
  const root = document.createElement("div")
  let frame, layout

  function show() {
    const fresh = document.createElement("template")
    fresh.innerHTML = model.text
    const wasAsking = root.querySelector("[data-focus]")
    morph(root, fresh.content)
    if (!wasAsking) root.querySelector("[data-focus]")?.select()
    const caption = root.querySelector("[data-frame]")?.dataset
    if (!caption || caption.frame === frame) return
    const value = (frame = caption.frame)
    requestAnimationFrame(() => model.send_msg({ act: "shown", value }))
    // A caption grows to fit its text but does not shrink: each change would redraw the plot.
    if (caption.layout !== layout) root.style.minHeight = ""
    root.style.minHeight = `${root.offsetHeight}px`
    layout = caption.layout
  }

  async function report(event) {
    const element = event.target.closest("[data-act]")
    if (!element || event.type !== trigger(element)) return
    if (event.type === "keydown" && event.key !== "Enter") return
    const named = [...root.querySelectorAll("[name]")]
    const fields = Object.fromEntries(named.map((one) => [one.name, one.value]))
    const message = { name: element.name ?? "", value: element.value ?? "", ...element.dataset, fields }
    element.isEdited = false
    if (element.type === "file") {
      const [file] = element.files
      // The server refuses a file of this length, and a longer message would close the socket.
      Object.assign(message, { name: file.name, value: await file.slice(0, 2 ** 24 + 1).text() })
      element.value = ""
    }
    model.send_msg(message)
  }

  function suggest({ type, target }) {
    if (type === "input") target.isEdited = true
    if (target.hasAttribute("list")) model.send_msg({ act: "suggest", value: target.value })
  }

  for (const type of ["input", "focusin"]) root.addEventListener(type, suggest)
  for (const type of ["click", "change", "input", "keydown"]) root.addEventListener(type, report)
  root.addEventListener("animationend", () => model.send_msg({ act: "dismiss" }))
  model.on("text", show)
  model.on("msg:custom", ({ name, content }) => {
    const file = new Blob([Uint8Array.from(atob(content), (letter) => letter.charCodeAt(0))])
    const link = document.createElement("a")
    Object.assign(link, { href: URL.createObjectURL(file), download: name }).click()
    URL.revokeObjectURL(link.href)
  })
  show()
  return root
}
