#!/bin/bash
if python3 -c 'from stats import median; assert (median([3, 1, 2]), median([4, 1, 3, 2])) == (2, 2.5)'
then echo 1; else echo 0; fi > /logs/verifier/reward.txt
