#!/bin/bash
if [ "$(curl --silent localhost:8000)" = ready ]
then echo 1; else echo 0; fi > /logs/verifier/reward.txt
