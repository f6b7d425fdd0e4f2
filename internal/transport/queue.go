package transport

// Queue is a ring of jobs that take turns, so that a short job never waits for
// the whole of a long one. A job is in one queue at most. The zero value is
// empty, and the user supplies the lock.
type Queue struct{ front *Job }

// Front returns the job whose turn it is, or nil.
func (q *Queue) Front() *Job { return q.front }

// Push adds a job at the back.
func (q *Queue) Push(j *Job) {
	if q.front == nil {
		q.front, j.before, j.after = j, j, j
		return
	}
	j.before, j.after = q.front.before, q.front
	j.before.after, j.after.before = j, j
}

// Remove takes a job out, if it is in.
func (q *Queue) Remove(j *Job) {
	if j.after == nil {
		return
	}
	j.before.after, j.after.before = j.after, j.before
	if q.front == j {
		if q.front = j.after; q.front == j {
			q.front = nil
		}
	}
	j.before, j.after = nil, nil
}

// Cut is [Job.Cut] for a job of this queue, which then goes to the back, or
// leaves if nothing more is left of it.
func (q *Queue) Cut(j *Job, pieces []Piece, size uint64, count int) []Piece {
	pieces, more := j.Cut(pieces, size, count)
	if q.Remove(j); more {
		q.Push(j)
	}
	return pieces
}

// Drain empties the queue and returns its jobs.
func (q *Queue) Drain() (jobs []*Job) {
	for q.front != nil {
		jobs = append(jobs, q.front)
		q.Remove(q.front)
	}
	return jobs
}

// Only reports whether the queue holds j and nothing else.
func (q *Queue) Only(j *Job) bool { return q.front == j && j.after == j }
