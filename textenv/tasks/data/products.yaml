# Made-up brands and model-written kinds of goods, for TextGen-Reviews-v0.
brands: [Northfield, Kestrel, Oakline, Marlow, Tern & Co, Pinewick, Halden, Corvo]
goods:
  train: [electric kettle, chef's knife, cast iron skillet, coffee grinder, toaster oven, rice cooker,
    stand mixer, lunch box, water bottle, ice cube tray, cordless drill, tape measure, step ladder, garden
      hose, leaf blower, bird feeder, camping tent, sleeping bag, hiking boots, rain jacket, wool socks,
    leather wallet, travel pillow, carry-on suitcase, bicycle pump, yoga mat, jump rope, tennis racket,
    wireless mouse, laptop stand, phone charger, portable speaker, computer monitor, inkjet printer, smoke
      alarm, desk lamp, office chair, bath towel, shower head, hair dryer, electric razor, hand cream,
    vacuum cleaner, steam iron, ceiling fan, dog leash, cat litter, baby monitor, jigsaw puzzle, fountain
      pen]
  test: [waffle maker, socket wrench set, folding hammock, swimming goggles, mechanical keyboard, alarm
      clock, electric toothbrush, air purifier, fish tank filter, sewing machine, winter gloves, car seat
      cover]
