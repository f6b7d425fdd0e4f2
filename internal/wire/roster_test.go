package wire

import (
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// As in golden_test.go, these bytes never change. They are written out field by field.

const goldenReplicaHex = "0700000000000000 03 04 01  06 683a31  04 6e6f  01 06 08  20 8001 14  02 06 673a32 0c "

var (
	goldenReplica = ReplicaState{
		Member: 7, Phase: Filling, Routes: TCP, Shares: true, Name: "h:1", Failure: "no", Version: -1, Fetched: 3, Target: 4,
		Done: 16, Total: 64, FromOwners: 10, FromReplicas: []Contributor{{"g:2", 6}},
	}
	goldenActivity    = unhex("12 04 06 08 0a 02")
	goldenCheckIn     = unhex(goldenRangeHex + "0a " + goldenReplicaHex)
	goldenRosterQuery = unhex(goldenRangeHex + "0600000000000000")
	goldenRoster      = unhex("02 " + goldenReplicaHex + "d00f 01")
)

func TestMessagesOfAnInspectionHaveTheirGoldenBytes(t *testing.T) {
	assert.Equal(t, []Method{32, 53, 54}, []Method{ActivityMethod, CheckInMethod, RosterMethod})
	assert.Equal(t, []Phase{0, 1, 2, 3, 4}, []Phase{Idle, Awaiting, Entering, Filling, Closed})
	activity := Activity{Newest: 9, Snapshots: 2, Readers: 3, WaitingReaders: 4, WaitingUpdates: 5, Failed: true}
	requireGolden(t, goldenActivity, activity, ParseActivity, (*Activity).Append)
	requireGolden(t, goldenCheckIn, CheckIn{goldenRange, 5, goldenReplica}, ParseCheckIn, (*CheckIn).Append)
	requireGolden(t, goldenRosterQuery, RosterQuery{goldenRange, 6}, ParseRosterQuery, (*RosterQuery).Append)
	requireGolden(t, goldenRoster, Roster{{goldenReplica, 1000, true}}, ParseRoster, (*Roster).Append)
}

func rosterOf(count int, s ReplicaState) (r Roster) {
	for i := range count {
		s.Member = uint64(i + 1)
		r = append(r, RosterEntry{ReplicaState: s, AgeMillis: math.MaxInt64})
	}
	return r
}

func TestRosterThatMakesNoSenseIsRefused(t *testing.T) {
	for i, r := range []Roster{
		{{}},
		rosterOf(1, ReplicaState{Phase: Closed + 1}),
		rosterOf(1, ReplicaState{Version: -2}),
		rosterOf(1, ReplicaState{Done: -1}),
		rosterOf(MaxRosterPage+1, ReplicaState{}),
		slices.Repeat(rosterOf(1, ReplicaState{}), 2),
	} {
		_, err := ParseRoster(r.Append(nil))
		assert.ErrorIs(t, err, ErrProtocol, i)
	}
}

func TestLongestRosterIsShortenedToFitAReply(t *testing.T) {
	const most = math.MaxInt64
	long := strings.Repeat("x", 10*MaxRosterText)
	page := rosterOf(MaxRosterPage, ReplicaState{
		Name: long, Failure: long, Version: most, Fetched: most, Target: most, Done: most, Total: most, FromOwners: most,
		FromReplicas: slices.Repeat([]Contributor{{long, most}}, 10*MaxContributors),
	})
	require.LessOrEqual(t, len(page.Append(nil)), MaxBlockReply)
	parsed, err := ParseRoster(page.Append(nil))
	require.NoError(t, err)
	require.Equal(t, long[:MaxRosterText], parsed[MaxRosterPage-1].FromReplicas[MaxContributors-1].Name)
}

func FuzzActivity(f *testing.F) { roundTrips(f, ParseActivity, (*Activity).Append, goldenActivity) }
func FuzzCheckIn(f *testing.F)  { roundTrips(f, ParseCheckIn, (*CheckIn).Append, goldenCheckIn) }
func FuzzRoster(f *testing.F)   { roundTrips(f, ParseRoster, (*Roster).Append, goldenRoster) }

func FuzzRosterQuery(f *testing.F) {
	roundTrips(f, ParseRosterQuery, (*RosterQuery).Append, goldenRosterQuery)
}
