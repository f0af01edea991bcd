## Reads a battle log: a CSV file of finite numbers, with a header row.

import std/[math, parsecsv, sequtils, strformat, strutils]

type BattleLog* = object
  path*: string
  names*: seq[string]
  rows*: seq[seq[float]]

proc readBattleLog*(path: string): BattleLog =
  var parser: CsvParser
  parser.open(path)
  defer: parser.close()
  parser.readHeaderRow()
  result = BattleLog(path: path, names: parser.headers.mapIt(it.strip))
  while parser.readRow(columns = result.names.len):
    var row: seq[float]
    for column, cell in parser.row:
      row.add(try: cell.strip.parseFloat except ValueError: NaN)
      if row[^1].classify in {fcNan, fcInf, fcNegInf}:
        quit &"{path}, row {parser.processedRows}, {result.names[column]}: '{cell}' is not a number"
    result.rows.add row
  if result.rows.len == 0: quit path & " has no rows"

proc hasColumn*(log: BattleLog, name: string): bool = name in log.names.map(toLowerAscii)

proc extractColumn*(log: BattleLog, name: string): seq[float] =
  ## Matches `name` case-insensitively, and exits the program if there is no such column.
  let index = log.names.map(toLowerAscii).find(name.toLowerAscii)
  if index < 0: quit &"{log.path}: the comma-separated header has no column {name}"
  log.rows.mapIt(it[index])
