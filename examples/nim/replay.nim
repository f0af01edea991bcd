## Replays a battle log through the client, and prints its diagnosis.
##
##   nim c -r -d:release examples/nim/replay.nim battle.csv [COLUMN_TO_IGNORE ...]
##
## The file has a header, and the columns `round`, `turn` and `resolved_turn`. With `guess_factor`
## and `half_width`, a gun of 15 bins is scored by hit rate. Otherwise the last column is the class
## index, from 0. Every other column is numeric, and is thermometer-encoded in six bits.

import std/[algorithm, json, os, sequtils, strutils]
import battlelog, tmdiag

const
  reservedColumns = ["round", "turn", "resolved_turn", "guess_factor", "half_width"]
  bitsPerColumn = 6
  nBins = 15

proc replayBattle*(path: string, ignoredColumns: seq[string]) =
  let log = readBattleLog(path)
  let times = reservedColumns[0..2].mapIt(log.extractColumn(it).mapIt(it.int))
  let hasWithin = log.hasColumn("guess_factor") and log.hasColumn("half_width")
  let labels = log.extractColumn(if hasWithin: "guess_factor" else: log.names[^1])
  let within = if hasWithin: log.extractColumn("half_width") else: @[]

  var thresholds: seq[tuple[column: int, threshold: float]]
  let blocks = newJArray()
  for column, name in log.names[0..^2]:
    if name.toLowerAscii in @reservedColumns & ignoredColumns.map(toLowerAscii): continue
    let values = log.rows.mapIt(it[column]).sorted
    let edges = toSeq(1..bitsPerColumn).mapIt(values[it * values.len div (bitsPerColumn + 1)])
    for edge in edges: thresholds.add (column, edge)
    blocks.add %*{"name": name, "count": edges.len, "bitNames": edges.mapIt(name & ">" & $it)}

  let stream = openStream(
    nBits = thresholds.len, nClasses = if hasWithin: nBins else: labels.max.int + 1,
    nClauses = 40, nStates = 64, s = 3.0, name = path.extractFilename,
    spec = %*{"blocks": blocks}, capacity = log.rows.len)
  for index, row in log.rows:
    var bits: seq[bool]
    for (column, threshold) in thresholds: bits.add row[column] > threshold
    let (round, turn, resolvedAt) = (times[0][index], times[1][index], times[2][index])
    if hasWithin: stream.add(bits, labels[index], within[index], turn, round, resolvedAt)
    else: stream.add(bits, labels[index].int, turn, round, resolvedAt)
  if not stream.close(timeoutMs = 60_000): quit QuitFailure

  let status = stream.status
  echo "stream ", status.id, ": ", status.samplesSeen, " samples"
  echo status.healthLine
  echo status.metric, " ", status.accuracy.formatFloat(ffDecimal, 3),
    ", baseline ", status.baselineAccuracy.formatFloat(ffDecimal, 3)
  for alert in stream.takeAlerts(): echo "alert at ", alert.atSample, ": ", alert.message
  let diagnosis = stream.diagnose(){"diagnosis"}
  echo "cause: ", diagnosis{"cause"}.getStr, "\n", diagnosis{"summary"}.getStr

when isMainModule:
  if paramCount() == 0: quit "usage: replay battle.csv [COLUMN_TO_IGNORE ...]"
  try:
    replayBattle(paramStr(1), commandLineParams()[1..^1])
  except IOError as error:
    quit error.msg
