<?php
// Runs a command between its last request and the answer: late-reader.php shell_exec|proc_open ADDRESS PORT COUNT SIZE
// It runs the command once the file `go` exists, and then prints the answer.
[, $way, $address, $port, $count, $size] = $argv;

$socket = stream_socket_client("tcp://$address:$port") or exit(1);
for ($turn = 0; $turn < $count; $turn++) {
    fwrite($socket, str_repeat('x', $size));
    strlen(stream_get_contents($socket, $size)) == $size or exit(1);
}
fwrite($socket, 'the answer');
while (!file_exists('go')) usleep(20000);
$way == 'shell_exec' ? shell_exec('true') : proc_close(proc_open('true', [], $pipes));
echo stream_get_contents($socket);
