#ifndef TP
#define TP 240
#endif
#ifndef TB
#define TB 240
#endif
#ifndef TW
#define TW 45
#endif
