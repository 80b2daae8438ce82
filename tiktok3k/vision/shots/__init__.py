"""Detection of the transitions between shots (continuous footage): cuts, dissolves, wipes and fades."""
