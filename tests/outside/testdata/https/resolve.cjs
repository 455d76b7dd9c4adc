// Makes every name resolve to TEST_ADDRESS.
require("node:dns").lookup = (_name, options, done) => {
  const address = process.env.TEST_ADDRESS;
  process.nextTick(() => (options.all ? done(null, [{ address, family: 4 }]) : done(null, address, 4)));
};
