package model

// Comparisons returns what to compare for a reader that takes some keys from the first
// rank that has them, and that lets the second key of each tied pair stand for the first.
func (m *Merged) Comparisons(keys []string, tied [][2]string) []Comparison {
	var p Plan
	for _, key := range keys {
		if t := m.byKey[key]; !t.Placed && len(t.Shards) > 1 {
			p.compareRanks(key, t)
		}
	}
	for _, pair := range tied {
		p.compareTied(m, pair[0], pair[1])
	}
	return p.Comparisons
}
