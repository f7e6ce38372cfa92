<?php
// PHP loads its extensions with RTLD_DEEPBIND: client.php sockets|pgsql ADDRESS PORT COUNT SIZE [COMMAND]
// The command runs after the first exchange.
[, $extension, $address, $port, $count, $size] = $argv;

function by_sockets($address, $port) {
    $socket = socket_create(AF_INET, SOCK_STREAM, SOL_TCP);
    socket_connect($socket, $address, $port) or exit(1);
    return function ($text) use ($socket) {
        socket_write($socket, $text);
        socket_recv($socket, $echoed, strlen($text), MSG_WAITALL);
        return $echoed;
    };
}

function by_pgsql($address, $port) {
    $database = pg_connect("host=$address port=$port user=bench dbname=postgres") or exit(1);
    return fn($text) => pg_fetch_result(pg_query_params($database, 'SELECT $1::text', [$text]), 0, 0);
}

$echo = "by_$extension"($address, $port);
for ($turn = 0; $turn < $count; $turn++) {
    $text = bin2hex(random_bytes($size / 2));
    $echo($text) === $text or exit(1);
    if ($turn == 0 && isset($argv[6])) shell_exec($argv[6]);
}
