// Echoes one connection, and after each read makes a fault that V8 handles by SIGSEGV: node faults.js PORT
// It prints how many it has caught.

// (module (memory 1) (func (export "f") (param i32) (result i32) (i32.load (local.get 0))))
const code =
  "0061736d01000000" + "01060160017f017f" + "03020100" + "0503010001" + "07050101660000" + "0a0901070020002802000b";
const load = new WebAssembly.Instance(new WebAssembly.Module(Buffer.from(code, "hex"))).exports.f;

let caught = 0;
const server = require("node:net").createServer((socket) => {
  server.close();
  socket.pipe(socket);
  socket.on("data", () => {
    try {
      load(1 << 20);
    } catch (error) {
      caught += error instanceof WebAssembly.RuntimeError;
    }
  });
  socket.on("close", () => console.log(caught));
});
server.listen(Number(process.argv[2]));
