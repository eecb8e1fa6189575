# What the task model reads before each request. Model-written.
alphabetize: |
  Each list is followed by ||| and a try at sorting it. Correct the try as the feedback says.

  ---

  wasp fern tulip cedar ||| cedar tulip fern wasp
  Feedback: fern is out of order
  Edit: cedar fern tulip wasp

  ---

  plum otter badger kettle ||| badger otter plum
  Feedback: kettle was left out
  Edit: badger kettle otter plum

  ---

  maple eagle spade ||| eagle lantern maple spade
  Feedback: lantern does not belong
  Edit: eagle maple spade

  ---

  heron walnut barrel raven ||| barrel harbor raven walnut
  Feedback: harbor should be heron
  Edit: barrel heron raven walnut

  ---

  meadow anchor thimble ||| anchor meadow thimble anchor
  Feedback: anchor appears twice
  Edit: anchor meadow thimble

  ---

  saddle comet pebble ||| comet pebble saddle
  Feedback: no change needed
  Edit: comet pebble saddle

topics: |
  Each question is asked twice, the second time with a remark on the first answer. Answer it better.

  ---

  The village ferry stopped running in March, when its engine failed. A new engine came in June. Fares were then raised by a tenth to pay for it.

  Question: What does the text say about the ferry's engine?

  Answer: It failed in March.

  Question: What does the text say about the ferry's engine? The answer should say when it was replaced and how that was paid for.

  Answer: It failed in March and was replaced in June, and higher fares paid for it.

interscript: |
  Give the one edit that mends the steps, as the feedback says.

  ---

  Goal: post a letter
  Steps: 1. write the letter 2. seal the envelope 3. walk to the postbox 4. drop the letter in
  Feedback: A letter will not be delivered without a stamp.
  Edit: Insert 'stick on a stamp' after 2

  ---

  Goal: charge a phone
  Steps: 1. find the charger 2. plug in the phone 3. unplug the charger 4. wait for the battery to fill
  Feedback: The charger has to stay plugged in.
  Edit: Remove 3

  ---

  Goal: peel an orange
  Steps: 1. pull off the peel 2. pick up the orange 3. throw the peel away
  Feedback: You must hold the orange before you can peel it.
  Edit: Reorder 1 , 2

plain: |
  Rewrite each draft as the feedback says.

  ---

  Tell Ana that the meeting has moved to Friday at ten.
  Draft: Hi Ana, the meeting has moved.
  Feedback: Give the new day and time.
  Edit: Hi Ana, the meeting has moved to Friday at ten.
