"""Model-written passages for the fidelity benchmark: some to measure on, some to train on."""

MEASURED = [
    """The harbour at the mouth of the river was built for timber, and for two hundred years little
else passed through it. Logs came down in spring, when the snow melted, and were sorted in a shallow
lagoon behind the sea wall. When the forests upstream were exhausted, the town tried fishing, then
ship repair, and finally tourism. None of these employed as many people as the sawmills had. The
population fell by half between the wars, and the railway closed soon afterwards. Today the lagoon
is a nature reserve, known for the wading birds that stop there on their way north. Volunteers count
them every April, and their records, which go back sixty years, show that most species now arrive
about nine days earlier than they once did. Scientists have used these figures to study how warmer
winters change the timing of migration, and the town has opened a small museum in the old customs
house to explain the work to visitors.""",
    """Question: My bread always comes out dense, even though I follow the recipe. What am I doing
wrong? Answer: The most common cause is that the dough has not risen for long enough. Recipes give
times for a warm kitchen, and in a cool one the same dough may need twice as long. Judge by volume
instead: wait until it has doubled, and until a dent made with your finger fills in slowly. Second,
check your yeast by stirring a teaspoon into warm water with a pinch of sugar. If it does not foam
within ten minutes, buy a new packet. Third, weigh the flour, because a cup can hold far more than
the recipe intends. Question: Should I knead it for longer? Answer: Perhaps. Stretch a small piece
between your fingers. If you can see light through it before it tears, you have kneaded enough. If
not, let it rest for five minutes and try again. Finally, let the loaf cool before you slice it.""",
    """A hash table stores each item in a slot that is computed from its key. When two keys want the
same slot, the table must keep both, either in a list or in the next free place. The function below
counts words with one.

def count_words(lines):
    counts = {}
    for line in lines:
        for word in line.lower().split():
            counts[word] = counts.get(word, 0) + 1
    return sorted(counts.items(), key=lambda item: -item[1])

Each lookup takes constant time on average, so the loop is linear in the length of the text. Sorting
the result costs more, but only in the number of distinct words. If a table of 1,000 slots holds 750
items, its load factor is 0.75, and most implementations would double its size at that point.""",
    """Marta had promised herself that she would not open the letter until the train had left the
city. She watched the warehouses give way to gardens, and the gardens to wet brown fields, and still
it lay on her knee. "Bad news?" asked the old man opposite, who had been peeling an orange since the
station. "I don't know yet," she said. "Then it's neither," he said, and offered her a piece. She
laughed, and because she was laughing it was easy to slide her thumb under the flap. There was a
single sheet inside, in her brother's square handwriting. He had sold the boat, he wrote, and the
house would be next unless she had a better idea. She read it twice. Outside, the rain had stopped,
and a line of poplars went by like the teeth of a comb. She found a pencil in her coat, turned the
letter over, and began to add up everything she owned.""",
]

TRAINED = [
    """Captain's log, day twelve. Wind from the north-west, freshening. We took in the topsails at
dawn and pumped the well dry by eight bells. The cook reports four barrels of water and one of beef.
Sighted a whale to larboard at noon. All hands well, save the carpenter, who has a fever.""",
    """Captain's log, day thirteen. Wind from the west, blowing hard. We lay to under a storm sail
and shipped much water forward. The mate reports the foremast sprung below the cap. Sighted nothing
all day. All hands tired, and the carpenter no better, though he has taken some broth.""",
    """Captain's log, day fourteen. Wind from the south, falling light. We fished the foremast with
two spars and made sail again by six bells. The boatswain reports the spare canvas rotten. Sighted
weed and a land bird at dusk. All hands cheerful, and the carpenter is on deck again.""",
    """Captain's log, day fifteen. Wind from the east, steady. We sounded at midnight and found sand
at forty fathoms. The lookout reports breakers two leagues off the bow. Sighted the island at first
light and anchored in the bay. All hands ashore by turns, to fill the casks and cut wood.""",
]
