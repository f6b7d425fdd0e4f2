package link

// Reclaimed reports, on the owner's end, whether the owner has closed the stream to spare a
// descriptor. Its end then says nothing of the holder.
func (s *Stream) Reclaimed() bool {
	if s.budget == nil {
		return false
	}
	s.budget.mu.Lock()
	defer s.budget.mu.Unlock()
	return s.reclaimed
}
