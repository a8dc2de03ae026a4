/* The asynchronous operations on shared memory that a block has started and not yet waited for.

   A destination is uninitialized until a thread tests the copy's mbarrier after its last arrival,
   so an early read is reported whichever thread runs first. A source is read at the start and again
   at the wait, so an early write is reported too. */

#define TRANSFER_UNIT 16

enum transfer_kind { INCOMING_COPY, OUTGOING_COPY, PRODUCT_OPERAND };

struct transfer {
  struct transfer *next;
  enum transfer_kind kind;
  const struct site *site;
  uint32_t warp_index, lane;
  uint32_t age;                   /* 1 + the number of later groups; 0 until it is committed */
  struct memory_barrier *barrier; /* of an incoming copy */
  uint32_t unit_count;
  struct transfer_unit {
    uint8_t *data;
    uint32_t address;
    uint8_t bytes[TRANSFER_UNIT];
  } units[];
};

/* Appends a transfer with room for `unit_capacity` units to the list of `block`. */
static struct transfer *add_transfer(struct block *block, struct transfer header,
                                     uint32_t unit_capacity) {
  struct transfer **link = &block->transfers;
  while (*link) link = &(*link)->next;
  *link = require_memory(malloc(sizeof header + unit_capacity * sizeof *header.units));
  **link = header;
  return *link;
}

static void remove_transfer(struct transfer **link) {
  struct transfer *transfer = *link;
  *link = transfer->next;
  free(transfer);
}

static void discard_transfers(struct block *block) {
  while (block->transfers) remove_transfer(&block->transfers);
}

/* Reads aligned units of shared memory, with one lookup for those in the same array. */
static void read_units(struct warp *warp, const struct transfer *transfer,
                       struct transfer_unit *units, uint32_t count) {
  const struct site *site = transfer->site;
  const bool checks_races = site->flags & CHECKS_RACES;
  for (struct transfer_unit *unit = units; unit < units + count;) {
    const struct target target = require_target(warp, site, transfer->lane, SPACE_SHARED,
                                                unit->address, TRANSFER_UNIT, READ);
    struct race_check check;
    if (checks_races)
      check = begin_race_check(warp, site, target.storage, SPACE_SHARED, READ, TRANSFER_UNIT);
    do {
      const uint64_t offset = target.offset + (unit->address - target.address);
      unit->data = target.storage->data + offset;
      if (checks_races) check_lane(&check, transfer->lane, offset, false);
    } while (++unit < units + count && is_in_bounds(target, unit->address, TRANSFER_UNIT));
  }
}

/* Starts to read the next `count` units of `transfer`, whose addresses are set. */
static const struct transfer_unit *start_reads(struct warp *warp, struct transfer *transfer,
                                               uint32_t count) {
  struct transfer_unit *units = transfer->units + transfer->unit_count;
  read_units(warp, transfer, units, count);
  for (uint32_t index = 0; index < count; index++)
    memcpy(units[index].bytes, units[index].data, TRANSFER_UNIT);
  transfer->unit_count += count;
  return units;
}

static bool is_own_transfer(const struct transfer *transfer, const struct warp *warp,
                            uint32_t lanes, enum transfer_kind kind) {
  return transfer->kind == kind && transfer->warp_index == warp->index &&
         has_lane(lanes, transfer->lane);
}

/* Immediate: the `enum transfer_kind`. */
RUNTIME_CALL(commit_transfers) {
  for (struct transfer *transfer = warp->block->transfers; transfer; transfer = transfer->next)
    transfer->age += is_own_transfer(transfer, warp, mask, get_immediates(site)[0]);
  return 0;
}

static void check_source_at_wait(struct warp *warp, struct transfer *transfer,
                                 const struct site *wait_site) {
  const struct storage *shared = &warp->block->shared;
  read_units(warp, transfer, transfer->units, transfer->unit_count);
  for (uint32_t index = 0; index < transfer->unit_count; index++) {
    const struct transfer_unit *unit = &transfer->units[index];
    if (unlikely(memcmp(unit->data, unit->bytes, TRANSFER_UNIT)))
      report(warp, transfer->site, transfer->lane, "data-race",
             "the asynchronous read at %s races with a write before its wait at %s",
             describe_location(warp->block, shared, unit->data - shared->data).characters,
             describe_site(wait_site).characters);
  }
}

/* Immediates: the `enum transfer_kind`, and how many of the latest groups remain pending. */
RUNTIME_CALL(wait_for_transfers) {
  for (struct transfer **link = &warp->block->transfers; *link;) {
    if (!is_own_transfer(*link, warp, mask, get_immediates(site)[0]) ||
        (*link)->age <= (uint32_t)get_immediates(site)[1]) {
      link = &(*link)->next;
      continue;
    }
    if (execution.checks_races) check_source_at_wait(warp, *link, site);
    remove_transfer(link);
  }
  return 0;
}

/* Writes the copies that signal `barrier` to their destinations, and returns their size. */
static uint32_t deliver_copies(struct block *block, const struct memory_barrier *barrier) {
  uint32_t size = 0;
  for (struct transfer **link = &block->transfers; *link;) {
    const struct transfer *copy = *link;
    if (copy->barrier != barrier) {
      link = &(*link)->next;
      continue;
    }
    for (uint32_t index = 0; index < copy->unit_count; index++)
      memcpy(copy->units[index].data, copy->units[index].bytes, TRANSFER_UNIT);
    size += copy->unit_count * TRANSFER_UNIT;
    remove_transfer(link);
  }
  return size;
}
