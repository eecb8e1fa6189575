# The words of TextGen-Alphabetize-v0.
# Each is one token for T5, which keeps episodes short.
words: [acid, actor, album, angle, animal, ankle, apple, arm, army, artist, baby, bag, ball, banana, bank,
  basket, beach, bear, bed, bell, bench, bird, boat, book, bottle, box, bread, bridge, brush, butter,
  cabin, cake, camera, candle, car, carpet, castle, cat, chair, cheese, chicken, city, clock, cloud, coat,
  coffee, corn, cup, dance, desert, desk, diamond, dinner, doctor, dog, door, dragon, dream, dress, drum,
  duck, dust, earth, edge, egg, elbow, engine, evening, eye, fabric, farm, father, fence, field, finger,
  fire, fish, flag, floor, flower, forest, fruit, game, garden, garlic, gate, gift, glass, goat, gold,
  grape, grass, guitar, hair, hand, heart, hill, honey, horse, hotel, house, idea, insect, iron, island,
  jacket, jam, jazz, judge, juice, jungle, key, kid, kitchen, knee, knife, ladder, lake, lamp, leaf, leather,
  lemon, letter, library, lunch, machine, map, market, meat, metal, milk, mirror, money, moon, mountain,
  mouse, music, nail, neck, needle, nest, night, noise, nose, nurse, oak, ocean, office, oil, olive, onion,
  orange, oven, paint, paper, park, pencil, pepper, piano, pillow, pizza, plane, plate, pocket, potato,
  queen, quilt, rabbit, radio, rain, ribbon, rice, river, road, rock, roof, rope, rose, salad, salt, school,
  sheep, shirt, shoe, silver, snake, snow, soap, spoon, star, stone, sugar, table, tea, teacher, tent,
  ticket, tomato, tooth, towel, tower, train, tree, truck, umbrella, uncle, uniform, valley, van, village,
  vinegar, violin, voice, wagon, wall, wallet, water, wheel, window, winter, wood, wool, yard, year, yogurt,
  zero, zone]
