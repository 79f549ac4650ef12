#!/bin/bash
count-level ERROR "$SERVICE_LOG" > errors.txt
