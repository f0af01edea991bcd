## A test driver: reads a command from each line of stdin, and prints the client's state as JSON.

import std/[json, os, random, sequtils, strutils]
import ../../examples/nim/[replay, tmdiag]

if paramCount() > 0:
  replayBattle(paramStr(1), @[])
  quit()

let stream = openStream(nBits = 4, nClasses = 2, nClauses = 6, nStates = 8, s = 3.0, name = "game",
                        project = "gun", `case` = "walls", revision = "v2",
                        machine = %*{"T": 2}, capacity = 3000)
var (tick, gate) = (0, newJNull())
for line in stdin.lines:
  let (command, argument) = (line.split[0], line.split[1].parseInt)
  case command
  of "follow": # 1,000 samples whose label is the bit at index `argument`
    for _ in 1..1000:
      let bits = newSeqWith(4, rand(1).uint8)
      stream.add(bits & bits.mapIt(1 - it), label = bits[argument].int, order = tick, round = 0,
                 resolvedAt = tick + 5, prediction = bits[argument].int)
      inc tick
  of "label": stream.add([1, 0, 1, 0], label = argument)
  of "snapshot": stream.snapshot(newSeqWith(2, newSeqWith(48, argument.int16)))
  of "drain":
    while stream.countQueuedSamples > 0: sleep 2
  of "close": discard stream.close(timeoutMs = argument)
  of "battles": # each battle opens and closes three streams, whose sender threads exit
    for _ in 1..argument:
      let heads = newSeqWith(3, openStream(4, nClasses = 2, nClauses = 6, nStates = 8, s = 3.0))
      for head in heads:
        for _ in 1..150: head.add(newSeqWith(4, rand(1)), label = rand(1))
      for head in heads: doAssert head.close(60_000) and head.status.samplesSeen == 150
  of "gate":
    try:
      discard stream.diagnose(%*{"groups": ["diagnosis"]}, last = argument,
                              failOn = "healthy,model,data,inconclusive")
    except GateError as error:
      gate = %*{"message": error.msg, "report": error.report}
  echo %*{"status": stream.status, "alerts": stream.takeAlerts, "error": stream.lastError,
          "queued": stream.countQueuedSamples, "dropped": stream.dropped,
          "droppedSnapshots": stream.droppedSnapshots, "gate": gate}
  stdout.flushFile()
