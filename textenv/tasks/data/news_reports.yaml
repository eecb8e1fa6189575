# Model-written parts of the documents of TextGen-Summarize-v0.
towns: [Ashford, Milton, Newport, Dover, Preston, Clifton, Salem, Bristol, Kent, Hudson]
places: [library, market, museum, bridge, station, school, theatre, clinic, pool, park]
days: [Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday]
# What happened, as the report tells it, and as the summary does.
events:
- ['It was shut on {day} after a flood.', 'closed on {day} after a flood']
- ['A fire forced it to close on {day}.', 'closed on {day} after a fire']
- ['After long repairs, it reopened on {day}.', 'reopened on {day} after repairs']
- ['On {day} it won a prize for its design.', 'won a design prize on {day}']
- ['A storm damaged it on {day}.', 'was damaged by a storm on {day}']
- ['On {day} it received a large grant.', 'received a grant on {day}']
- ['The council sold it on {day}.', 'was sold by the council on {day}']
- ['It lost power for hours on {day}.', 'lost power on {day}']
openings:
- Many people in {town} use the {place}.
- The {place} in {town} is forty years old.
- '{town} has only one {place}.'
- There is news about the {place} in {town}.
asides:
- The mayor made no comment.
- Residents were surprised.
- A meeting is planned for next month.
- Local shops stayed open.
- More details are expected soon.
- Traffic was normal.
