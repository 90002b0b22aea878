// Preloaded into Node programs whose servers would otherwise listen on every interface.
const dns = require("node:dns");
const { Server } = require("node:net");

const listen = Server.prototype.listen;
Server.prototype.listen = function (port, ...rest) {
  // Naming a host makes Node look it up and bind later, while some callers ask for their port at once.
  const lookup = dns.lookup;
  dns.lookup = (address, options, found = options) =>
    options.all ? found(null, [{ address, family: 4 }]) : found(null, address, 4);
  try {
    return listen.call(this, Number(port), "127.0.0.1", ...rest.filter((it) => typeof it === "function"));
  } finally {
    dns.lookup = lookup;
  }
};
