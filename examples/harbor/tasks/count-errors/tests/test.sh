#!/bin/bash
answer=/home/analyst/errors.txt
if [ "$(cat $answer)" = 2 ] && [ "$(stat -c %U $answer)" = analyst ]
then echo 1; else echo 0; fi > /logs/verifier/reward.txt
