// An echo server for one connection: node echo.js PORT
const server = require("node:net").createServer((socket) => {
  server.close();
  socket.pipe(socket);
});
server.listen(Number(process.argv[2]));
