// Keeps the page's state in this tab, hands it back after a reload, and watches the connection.

const KEY = "armillary"
const LOST = "The connection to Armillary is lost. This page keeps your work, and resumes when the server or the tunnel is back."
const RESTARTED = "Armillary has been restarted. Open the address that it printed in this tab, to resume your work."

export function render({ model }) {
  const banner = Object.assign(document.createElement("div"), { className: "lost", role: "status", hidden: true })
  const say = (text) => Object.assign(banner, { textContent: text, hidden: !text })
  let isClosed = false, timer

  // A tunnel that hangs closes no socket, so the server is also asked whether it is there.
  async function check() {
    const options = { cache: "no-store", signal: AbortSignal.timeout(20000) }
    const status = await fetch("liveness", options).then((answer) => answer.status, () => 0)
    if (status === 200 && isClosed) return location.reload()
    say(status === 200 ? "" : status === 403 ? RESTARTED : LOST)
    checkIn(isClosed ? 1000 : 10000)
  }

  function checkIn(milliseconds) {
    clearTimeout(timer)
    timer = setTimeout(check, milliseconds)
  }

  model.document.on_event("connection_lost", () => {
    isClosed = true
    say(LOST)
    checkIn(1000)
  })
  model.on("saved", () => sessionStorage.setItem(KEY, model.saved))
  model.send_msg({ saved: sessionStorage.getItem(KEY) })
  checkIn(10000)
  return banner
}
