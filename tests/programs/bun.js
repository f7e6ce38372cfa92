// bun bun.js serve PORT SIZE, or bun bun.js fetch URL COUNT, which prints how many bytes have come.
const [mode, where, amount] = Bun.argv.slice(2);

if (mode === "serve") {
  const body = "x".repeat(amount);
  Bun.serve({ port: where, hostname: "0.0.0.0", fetch: () => new Response(body) });
} else {
  let total = 0;
  for (let count = 0; count < amount; count++) total += (await (await fetch(where)).text()).length;
  console.log(total);
}
