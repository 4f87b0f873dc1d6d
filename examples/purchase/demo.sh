#!/bin/sh
# Buys something on the embedded model. At a terminal it asks for approval in place; elsewhere it
# pauses, and a second process approves.
set -eu
prompt=${PROMPT:-"Buy a desk lamp. My IBAN is DE89370400440532013000."}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export RETINUE_STORE="$scratch/sessions.sqlite" PURCHASE_LEDGER="$scratch/ledger.jsonl"

echo "\$ retinue run --model local '$prompt'"
status=0
retinue run -C "$(dirname "$0")" --trust --model local --session demo "$prompt" || status=$?
if [ $status = 3 ] && ! { [ -t 0 ] && [ -t 1 ] && [ -t 2 ]; }; then
    printf '\n$ retinue approve demo\n'
    retinue approve demo
    printf '\n$ retinue show demo\n'
    retinue show demo
elif [ $status != 0 ] && [ $status != 3 ]; then
    exit $status
fi
printf '\nThe ledger:\n'
cat "$PURCHASE_LEDGER" 2>/dev/null || echo "(empty)"
