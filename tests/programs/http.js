// A web server, alone or with workers that are passed their connections: node http.js PORT SIZE WORKERS
const cluster = require("node:cluster");
const [port, size, workers] = process.argv.slice(2).map(Number);

if (cluster.isPrimary && workers > 0) {
  for (let count = 0; count < workers; count++) cluster.fork();
} else {
  const body = Buffer.alloc(size, "x");
  require("node:http")
    .createServer((request, response) => response.end(body))
    .listen(port, "0.0.0.0", () => console.log("listening"));
}
