#!/bin/sh
# Stands in for ssh under mpirun: it leaves the command in a file, for the test to start on the other host.
shift
echo "$*" >remote-command.new
mv remote-command.new remote-command
